"""Turns modules and weights into proxies and remote tensors in place, and back again.

Each object keeps its identity and gains a subclass, as with torch's own parametrizations. So
attributes, `isinstance`, hooks, ties and the order of `parameters()` all stay as they were.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from hetero.errors import SpecError
from hetero.runtime.autograd import OnWorkers
from hetero.split.calling.caller import ModuleCaller
from hetero.split.calling.chains import CHAINING, names_of
from hetero.split.sharing.attributes import PROXY_ATTRIBUTE, Wrapped
from hetero.split.sharing.inventory import Callee
from hetero.split.weights.remote_tensors import (
    RemoteTensor,
)
from hetero.split.workers.driver import SplitWorkers


class SplitModel(Protocol):
    """What owns the workers of a proxy."""

    workers: SplitWorkers

    def gather(self) -> None: ...

    def close(self) -> None: ...


class ProxyLocation(NamedTuple):
    split: SplitModel | None  # None within a pipeline, which owns the workers
    caller: ModuleCaller
    callee: Callee


class Proxy(OnWorkers):
    """A module whose forward runs on a worker."""

    _original_class: type[nn.Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Slicing a container makes another of its class, which has no place on any worker."""
        return CHAINING.get(cls._original_class, cls._original_class)(*args, **kwargs)

    def close(self) -> None:
        """End the workers of the split that this module is part of."""
        close(self)

    def _get_name(self) -> str:
        return f"{super()._get_name()}@{location_of(self).caller.weights.address}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast happens on the worker. A move changes only where results arrive."""
        caller = location_of(self).caller
        caller.follow(fn)

        def change(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, RemoteTensor):
                return fn(tensor)
            probe = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            tensor.become(probe.dtype if caller.dtype is None else tensor.dtype, probe.device)
            return tensor

        return super()._apply(change, recurse)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any
    ) -> None:
        copying = {**local_metadata, "assign_to_params_buffers": False}
        super()._load_from_state_dict(state_dict, prefix, copying, *rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise SpecError(
            f"{self._get_name()} is on a worker, and cannot be copied or pickled; use "
            "state_dict(), or call hetero.gather(model) first"
        )


def location_of(proxy: nn.Module) -> ProxyLocation:
    return vars(proxy)[PROXY_ATTRIBUTE]


def splits_in(model: nn.Module) -> list[SplitModel]:
    proxies = [module for module in model.modules() if isinstance(module, Proxy)]
    return list(filter(None, dict.fromkeys(location_of(proxy).split for proxy in proxies)))


def close(model: nn.Module) -> None:
    """End the actors of every remote module in `model`. Their weights are not kept."""
    for split in splits_in(model):
        split.close()


def make_proxy(module: nn.Module, place: ProxyLocation, undo: ExitStack) -> None:
    original: type = type(module)
    undo.callback(setattr, module, "__class__", original)
    undo.callback(vars(module).pop, PROXY_ATTRIBUTE)
    module.__class__ = proxy_class(original)
    vars(module)[PROXY_ATTRIBUTE] = place


@functools.cache
def proxy_class(original: Any) -> type[Proxy]:
    @functools.wraps(original.forward)  # transformers reads the signature
    def forward(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        _, caller, callee = vars(self)[PROXY_ATTRIBUTE]
        if caller.must_run_here(callee):
            return original.forward(self, *args, **kwargs)
        call = torch.compiler.disable(caller.call) if torch.compiler.is_compiling() else caller.call
        try:
            return call(callee, ((args, tuple(kwargs.items())),))
        except Wrapped as wrapped:
            caller.warn_of_wrapper(str(wrapped))
        return original.forward(self, *args, **kwargs)  # the wrapper exists only here

    bases = Proxy, CHAINING.get(original, original)
    made: Any = type(original.__name__, bases, names_of(original) | {"_original_class": original})
    made.forward = forward  # only now, as `__init_subclass__` may wrap what it finds
    return made
