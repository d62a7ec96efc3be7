"""Turns modules and weights into proxies and remote tensors in place, and back again.

Each object keeps its identity and gains a subclass, as with torch's own parametrizations. So
attributes, `isinstance`, hooks, ties and the order of `parameters()` all stay as they were.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from hetero.errors import SpecError
from hetero.runtime.autograd import OnWorkers
from hetero.split.calling.caller import ModuleCaller
from hetero.split.calling.messages import info_of
from hetero.split.sharing.attributes import PROXY_ATTRIBUTE, Wrapped
from hetero.split.split_workers import SplitWorkers
from hetero.split.weights.remote_tensors import (
    RemoteTensor,
    RemoteView,
)
from hetero.storage.state_dicts import check_fit


class SplitModel(Protocol):
    """What owns the workers of a proxy."""

    workers: SplitWorkers

    def gather(self) -> None: ...

    def close(self) -> None: ...


class ProxyLocation(NamedTuple):
    split: SplitModel | None  # None within a pipeline, which owns the workers
    caller: ModuleCaller
    path: str


class Proxy(OnWorkers):
    """A module whose forward runs on a worker."""

    _original_class: type[nn.Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Slicing a container makes another of its class, which has no place on any worker."""
        return cls._original_class(*args, **kwargs)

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
        _, caller, path = location_of(self)
        if caller.has_hooks_below(path) or caller.caches_parametrizations(path):
            # Hooks are the caller's code, so the calls that they watch must start from here.
            return original.forward(self, *args, **kwargs)
        call = torch.compiler.disable(caller.call) if torch.compiler.is_compiling() else caller.call
        try:
            return call(path, args, kwargs)
        except Wrapped as wrapped:
            caller.warn_of_wrapper(str(wrapped))
        return original.forward(self, *args, **kwargs)  # the wrapper exists only here

    # Libraries save a model's class by name, and key their tables by it.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    made: Any = type(original.__name__, (Proxy, original), {**names, "_original_class": original})
    made.forward = forward  # only now, as `__init_subclass__` may wrap what it finds
    return made


def save_plain_tensors(module: nn.Module, state_dict: Any, prefix: str, _: Any) -> None:
    """A `state_dict` hook. The names of a tied weight get one tensor, as savers look for that."""
    for name, weight in (*module._parameters.items(), *module._buffers.items()):
        key = prefix + name
        view = state_dict.get(key)
        if isinstance(view, RemoteView) and isinstance(weight, RemoteTensor):
            location = weight.location
            earlier_key, earlier = location.last_saved or (key, lambda: None)
            tensor = earlier()
            if tensor is None or state_dict.get(earlier_key) is not tensor:
                tensor = location.weights.exports.add(view.cache.reference, view.cache.values)
                location.last_saved = key, weakref.ref(tensor)
            state_dict[key] = tensor


def check_shapes_first(module: nn.Module, state_dict: Any, prefix: str, *_: Any) -> None:
    """A `load_state_dict` hook. torch would load all that fits, and only then complain."""
    held = {
        name: info_of(weight)
        for named in (module.named_parameters, module.named_buffers)
        for name, weight in named(prefix.removesuffix("."), remove_duplicate=False)
        if not nn.parameter.is_lazy(weight)
    }
    given = {name: info_of(each) for name, each in state_dict.items() if isinstance(each, Tensor)}
    check_fit(given, held, "the state dict", strict=False)
