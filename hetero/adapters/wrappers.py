"""DontCast and CudaAdapter: modules that keep their own type or device inside another model."""

import textwrap
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from hetero.adapters.nested import tensors_in
from hetero.adapters.rule import adapt
from hetero.adapters.types import device_of, dtype_of
from hetero.errors import ConversionError

# What `.to()`, `.half()`, `.cuda()` and the like hand to `_apply`, which is all that a child sees
# of a call on its parent.
Change = Callable[[Tensor], Tensor]

_CPU = torch.device("cpu")


class _Wrapper(nn.Module):
    """Holds one module, knows its floating type, and notes each cast of the model around it."""

    def __init__(self, module: nn.Module, module_type: torch.dtype | str | None) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise ConversionError(
                f"{type(self).__name__} got a value of type '{type(module).__qualname__}'; "
                "pass an nn.Module"
            )
        self.module = module
        self.outer_type: torch.dtype | None = None
        self._given_type = None if module_type is None else dtype_of(module_type)
        if self._given_type is not None and not self._given_type.is_floating_point:
            raise ConversionError(
                f"module_type is {self._given_type}, but only floating tensors are cast; "
                "pass a floating type such as float32"
            )

    @property
    def module_type(self) -> torch.dtype | None:
        """The type given, else the one of the module's parameters or buffers, if there is one.

        It is read at each call, so a direct cast of the inner module takes effect.
        """
        if self._given_type is not None:
            return self._given_type
        # A wrapper inside may differ from its surroundings on purpose, so it is asked last.
        for layers in (list(_layers_outside(_Wrapper, self.module)), list(self.module.modules())):
            for weights in (nn.Module.parameters, nn.Module.buffers):
                types = {
                    weight.dtype
                    for layer in layers
                    for weight in weights(layer, recurse=False)
                    if weight.is_floating_point()
                }
                if types:
                    return types.pop() if len(types) == 1 else None
        return None

    def _note_cast(self, change: Change) -> None:
        # Only a cast makes two different types alike, and one probe would miss a cast to its own.
        single, double = probe(change, torch.float32), probe(change, torch.float64)
        if single is None or double is None:
            return
        if single.dtype == double.dtype and single.is_floating_point():
            self.outer_type = single.dtype

    def _output_type(self, inputs: list[Tensor]) -> torch.dtype | None:
        floating = [tensor.dtype for tensor in inputs if tensor.is_floating_point()]
        return self.outer_type or (floating[0] if floating else None)

    def _call_without_autocast(self, device: torch.device, args: tuple, kwargs: dict) -> Any:
        if not is_autocasting(device):
            return self.module(*args, **kwargs)
        with torch.autocast(device.type, enabled=False):
            return self.module(*args, **kwargs)


class DontCast(_Wrapper):
    """Keeps `module` in its own floating type when the model around it is cast, or autocast.

    The module still follows that model from device to device. `cast_in` converts inputs to the
    module's type. `cast_out`, by default equal to `cast_in`, converts outputs to the outer type:
    what the wrapper was last cast to or, before any cast, the type of its first floating input.
    """

    def __init__(
        self,
        module: nn.Module,
        cast_in: bool = False,
        cast_out: bool | None = None,
        module_type: torch.dtype | str | None = None,
    ) -> None:
        super().__init__(module, module_type)
        self.cast_in = cast_in
        self.cast_out = cast_in if cast_out is None else cast_out
        if (self.cast_in or self.cast_out) and self.module_type is None:
            raise ConversionError(
                f"DontCast cannot tell the type of {type(module).__name__}, whose parameters and "
                "buffers have no floating type or several; pass module_type"
            )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = tensors_in((args, kwargs))
        device = inputs[0].device if inputs else _CPU
        # Autocast lowers the inputs unasked, and is off inside, so they must be raised again.
        if self.cast_in or is_autocasting(device):
            args, kwargs = adapt((args, kwargs), dtype=self.module_type, strict=self.cast_in)
        output = self._call_without_autocast(device, args, kwargs)
        return adapt(output, dtype=self._output_type(inputs)) if self.cast_out else output

    def extra_repr(self) -> str:
        return f"cast_in={self.cast_in}, cast_out={self.cast_out}"

    def _apply(self, fn: Change, recurse: bool = True) -> Self:
        def keep_type(tensor: Tensor) -> Tensor:
            changed = probe(fn, tensor.dtype, tensor.device)
            if changed is None or changed.dtype == tensor.dtype:
                return fn(tensor)
            return tensor.to(changed.device)

        super()._apply(keep_type, recurse)
        self._note_cast(fn)
        return self


class CudaAdapter(_Wrapper):
    """Runs a CPU module inside a CUDA model, or the reverse, in the module's own floating type.

    The module computes where its weights are, or on the CPU if it has none; `device` puts it
    elsewhere. Outputs go to the device and type that the wrapper was last moved and cast to or,
    before that, to those of its first input.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device | str | None = None,
        module_type: torch.dtype | str | None = None,
    ) -> None:
        super().__init__(module, module_type)
        self.outer_device: torch.device | None = None
        self._weightless_device = _CPU if device is None else device_of(device)
        if device is not None:
            module.to(self._weightless_device)

    @property
    def module_device(self) -> torch.device:
        for layer in _layers_outside(CudaAdapter, self.module):
            for weight in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
                return weight.device
        return self._weightless_device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = tensors_in((args, kwargs))
        device = self.module_device
        args, kwargs = adapt((args, kwargs), device, self.module_type)
        output = self._call_without_autocast(device, args, kwargs)
        outer_device = self.outer_device or (inputs[0].device if inputs else None)
        return adapt(output, outer_device, self._output_type(inputs))

    def __repr__(self) -> str:
        return f"{type(self).__name__} {{\n{textwrap.indent(repr(self.module), '  ')}\n}}"

    def _apply(self, fn: Change, recurse: bool = True) -> Self:
        def keep_type_and_device(tensor: Tensor) -> Tensor:
            changed = probe(fn, tensor.dtype, tensor.device)
            if changed is None or (changed.dtype, changed.device) != (tensor.dtype, tensor.device):
                return tensor
            return fn(tensor)  # neither a cast nor a move: share_memory(), for one

        super()._apply(keep_type_and_device, recurse)
        self._note_cast(fn)
        self.outer_device = outer_device_after(fn, self.outer_device)
        return self


def outer_device_after(change: Change, before: torch.device | None) -> torch.device | None:
    """None for as long as the model has not been moved."""
    # Starting from the outer device tells `.cpu()` from a change that moves nothing.
    for start in (before or _CPU, _CPU):
        changed = probe(change, torch.float32, start)
        if changed is not None:
            return None if before is None and changed.is_cpu else changed.device
    return before


def probe(change: Change, dtype: torch.dtype, device: torch.device = _CPU) -> Tensor | None:
    """What `change` makes of an empty tensor, or None if it cannot be done.

    Whether that is an error is for a module with weights to move to say: in torch, `.cuda()` on a
    module that has none succeeds even with no GPU.
    """
    try:
        return change(torch.empty(0, dtype=dtype, device=device))
    except (AssertionError, RuntimeError):
        return None


def _layers_outside(kind: type, module: nn.Module) -> Iterator[nn.Module]:
    """`module` and its descendants, less the wrappers of this kind and what they hold."""
    if not isinstance(module, kind):
        yield module
        for child in module.children():
            yield from _layers_outside(kind, child)


def is_autocasting(device: torch.device) -> bool:
    # The first test spares torch 2.11's compiler the second, which it cannot trace.
    has_autocast = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    return has_autocast and torch.is_autocast_enabled(device.type)
