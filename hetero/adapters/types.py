"""Explicit changes of type and device, by PyTorch's names or Torch7's."""

from typing import Any

import torch
from torch import Tensor

from hetero.adapters.nested import map_tensors
from hetero.adapters.rule import adapt
from hetero.adapters.transfer import existing_device
from hetero.errors import ConversionError, did_you_mean

_TORCH7_WORDS = {
    torch.float32: "Float",
    torch.float64: "Double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
    torch.bool: "Bool",
}
_TORCH7_NAMES = {
    **{("cpu", dtype): f"torch.{word}Tensor" for dtype, word in _TORCH7_WORDS.items()},
    **{("cuda", dtype): f"torch.Cuda{word}Tensor" for dtype, word in _TORCH7_WORDS.items()},
    ("cuda", torch.float32): "torch.CudaTensor",
}
# Each name, less its "torch.", with the kind of device that it implies, if any, and its dtype.
_TYPES: dict[str, tuple[str | None, torch.dtype]] = {
    **{name: (None, item) for name, item in vars(torch).items() if isinstance(item, torch.dtype)},
    **{f"cuda.{word}Tensor": ("cuda", dtype) for dtype, word in _TORCH7_WORDS.items()},
    **{name.removeprefix("torch."): key for key, name in _TORCH7_NAMES.items()},
}


def convert(value: Any, to: torch.dtype | torch.device | Tensor | str) -> Any:
    """`value` with every tensor in it, integers included, changed to another type or device.

    `to` is a dtype, a device, a tensor to match, or the name of one: "float16", "cuda:1" or
    Torch7's "torch.CudaTensor". A tensor that already fits comes back as the same object.
    """
    device, dtype = _target(to)

    def convert_tensor(tensor: Tensor) -> Tensor:
        # A device with no index, such as that of "torch.CudaTensor", is met by any of its kind.
        stays = device is not None and device.index is None and device.type == tensor.device.type
        moved = adapt(tensor, None if stays else device)
        return moved if dtype is None else moved.to(dtype)

    return map_tensors(convert_tensor, value)


def dtype_name(dtype: torch.dtype) -> str:
    """As a spec writes it: `float32`."""
    return str(dtype).removeprefix("torch.")


def type_name(tensor: Tensor) -> str:
    """The Torch7 name of a tensor's type and device, which `convert` takes back."""
    if not isinstance(tensor, Tensor):
        raise ConversionError(
            f"type_name got a value of type '{type(tensor).__qualname__}'; pass a tensor"
        )
    name = _TORCH7_NAMES.get((tensor.device.type, tensor.dtype))
    if name is None:
        raise ConversionError(
            f"a {tensor.dtype} tensor on {tensor.device} has no Torch7 name; "
            "use its dtype and device instead"
        )
    return name


def dtype_of(type_: torch.dtype | Tensor | str) -> torch.dtype:
    """The dtype of a type that is given in any of the ways that `convert` takes."""
    _, dtype = _target(type_)
    if dtype is None:
        raise ConversionError(f"'{type_}' is a device, not a type; name a dtype such as float32")
    return dtype


def device_of(place: torch.device | Tensor | str) -> torch.device:
    """The device, which must exist, that is given in any of the ways that `convert` takes."""
    device, _ = _target(place)
    if device is None:
        raise ConversionError(f"'{place}' is a type, not a device; name one such as cpu or cuda")
    return existing_device(device)


def _target(to: Any) -> tuple[torch.device | None, torch.dtype | None]:
    match to:
        case torch.dtype():
            return None, to
        case torch.device():
            return to, None
        case Tensor():
            return to.device, to.dtype
        case str():
            return _named_target(to)
        case type() if to.__module__ in ("torch", "torch.cuda"):  # such as torch.FloatTensor
            return _named_target(f"{to.__module__}.{to.__name__}")
    raise ConversionError(
        f"cannot convert to a value of type '{type(to).__qualname__}'; "
        "pass a dtype, a device, a tensor to match or a type name"
    )


def _named_target(name: str) -> tuple[torch.device | None, torch.dtype | None]:
    short_name = name.removeprefix("torch.")
    if short_name in _TYPES:
        kind, dtype = _TYPES[short_name]
        return (torch.device(kind) if kind else None), dtype
    try:
        return torch.device(name), None
    except RuntimeError:
        prefix = name.removesuffix(short_name)
        advice = did_you_mean(name, [prefix + known for known in _TYPES]) or (
            "; use a dtype such as float32, a device, or a Torch7 name such as torch.FloatTensor"
        )
        raise ConversionError(f"unknown type name '{name}'{advice}") from None
