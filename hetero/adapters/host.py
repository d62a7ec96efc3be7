"""Keeps a submodule in host memory, and computes it on the CPU, inside a model on a GPU.

It does what a `CudaAdapter` around the submodule would, but in place: the module gains a subclass,
so every weight keeps its name. Its floating type and autocast follow those of the model.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hetero.adapters.nested import map_tensors, tensors_in
from hetero.adapters.rule import adapt
from hetero.adapters.wrappers import Change, is_autocasting, outer_device_after, probe
from hetero.compat import version_of

OUTER_DEVICE = "_outer_device"

_CPU = torch.device("cpu")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class OnHost(nn.Module):
    """Results go to the device of its inputs, or else to the one that the model was moved to."""

    _plain_class: type[nn.Module]
    _outer_device: torch.device | None = None

    def _apply(self, fn: Change, recurse: bool = True) -> Self:
        def stay(tensor: Tensor) -> Tensor:
            changed = probe(fn, tensor.dtype)
            return fn(tensor) if changed is None or changed.is_cpu else tensor.to(changed.dtype)

        super()._apply(stay, recurse)
        _send_results_to(self, outer_device_after(fn, self._outer_device))
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_on_host, (self._plain_class,), self.__getstate__()


def keep_on_host(module: nn.Module, outer_device: torch.device | None = None) -> None:
    """Without an `outer_device`, that is the device which its weights are taken from, if any."""
    if not isinstance(module, OnHost):
        devices = (weight.device for weight in module.parameters() if not weight.is_cpu)
        outer_device = outer_device or next(devices, None)
        _adapt(module.cpu())
        _send_results_to(module, outer_device)


def release_from_host(model: nn.Module) -> None:
    """Its host parts become plain modules, on the device of the model around them."""
    parts = [part for part in model.modules() if isinstance(part, OnHost)]
    for part in parts:
        part.__class__ = part._plain_class  # type: ignore[assignment]
    for part in parts:
        if device := vars(part).pop(OUTER_DEVICE, None):
            part.to(device)


def _adapt(module: nn.Module) -> None:
    """A container's members too, since the model may call them itself."""
    if not isinstance(module, OnHost):
        kind: Any = type(module)
        module.__class__ = _class_on_host(kind)
    for member in module.children() if isinstance(module, _CONTAINERS) else ():
        _adapt(member)


def _send_results_to(module: nn.Module, device: torch.device | None) -> None:
    """The members of a Sequential pass theirs on to each other, so these only follow inputs."""
    vars(module)[OUTER_DEVICE] = device
    for member in module.children() if isinstance(module, nn.ModuleList | nn.ModuleDict) else ():
        _send_results_to(member, device)


def _new_on_host(plain: Any) -> Any:
    return object.__new__(_class_on_host(plain))


@functools.cache
def _class_on_host(plain: Any) -> Any:
    @functools.wraps(plain.forward)  # transformers reads the signature
    def forward(self: OnHost, /, *args: Any, **kwargs: Any) -> Any:
        devices = (tensor.device for tensor in tensors_in((args, kwargs)) if not tensor.is_cpu)
        device = next(devices, self._outer_device or _CPU)
        if device == _CPU:
            return plain.forward(self, *args, **kwargs)
        call = torch.compiler.disable(_via_cpu) if torch.compiler.is_compiling() else _via_cpu
        return call(functools.partial(plain.forward, self), device, args, kwargs)

    # Libraries save a model's class by name, and key their tables by it.
    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__}
    made: Any = type(plain.__name__, (OnHost, plain), names | {"_plain_class": plain})
    if plain.forward is not nn.Module.forward:
        made.forward = forward
    return made


def _via_cpu(function: Callable[..., Any], device: torch.device, args: tuple, kwargs: dict) -> Any:
    """What it changes in an argument, be that a tensor, a list or a dict, reaches the original."""
    copies: dict[int, Tensor] = {}
    originals: dict[int, tuple[Tensor, int]] = {}  # by the copy's id, with the copy's version

    def to_cpu(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu and id(tensor) not in copies:
            copy = copies[id(tensor)] = _tracked_copy(tensor)
            originals[id(copy)] = tensor, version_of(copy)
        return copies.get(id(tensor), tensor)

    def back(tensor: Tensor) -> Tensor:
        return originals[id(tensor)][0] if id(tensor) in originals else adapt(tensor, device)

    own_args, own_kwargs = map_tensors(to_cpu, (args, kwargs), strict=False)
    with _autocast_as_on(device):
        result = function(*own_args, **own_kwargs)
    for copy in copies.values():
        original, version = originals[id(copy)]
        if version_of(copy) != version:
            original.copy_(adapt(copy, original.device))
    for given, own in zip(
        (*args, *kwargs.values()), (*own_args, *own_kwargs.values()), strict=True
    ):
        if own is not given and isinstance(given, list):
            given[:] = map_tensors(back, own, strict=False)
        elif own is not given and type(given) is dict:
            given.clear()
            given.update(map_tensors(back, own, strict=False))
    return map_tensors(back, result, strict=False)


def _tracked_copy(tensor: Tensor) -> Tensor:
    """One that was made in inference mode would not count the writes to it."""
    copy = adapt(tensor, _CPU)
    if not copy.is_inference():
        return copy
    with torch.inference_mode(False):
        return copy.clone()


def _autocast_as_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if not is_autocasting(device):
        return contextlib.nullcontext()
    return torch.autocast("cpu", torch.get_autocast_dtype(device.type))
