"""Changes a tensor's type, refusing every change that would wrap, truncate or overflow."""

import torch
from torch import Tensor

from hetero.adapters.types import dtype_name
from hetero.data.input_errors import element_error, input_error


def integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def misfit_reason(dtype: torch.dtype) -> str:
    """The end of the sentence about an element that this type cannot hold."""
    if dtype is torch.bool:
        return "is not a bool; use true, false, 1 or 0"
    if dtype.is_floating_point or dtype.is_complex:
        return f"is too large for {dtype_name(dtype)}; scale it, or declare a wider type"
    low, high = integer_range(dtype)
    return f"does not fit {dtype_name(dtype)}; use whole numbers from {low} to {high}"


def narrow(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Floating values may round; every other value arrives exactly or is an error."""
    if tensor.is_complex() and not dtype.is_complex:
        raise input_error(name, f"is complex, but is declared {dtype_name(dtype)}")
    converted = tensor.to(dtype)
    if tensor.layout is torch.strided:
        misfits = _misfits(tensor.detach(), converted.detach())
        if misfits is not None and misfits.any():
            index = int(misfits.flatten().nonzero()[0])
            element = tensor.flatten()[index].item()
            raise element_error(name, tensor.shape, index, element, misfit_reason(dtype))
    return converted


def _misfits(original: Tensor, converted: Tensor) -> Tensor | None:
    if converted.is_floating_point() or converted.is_complex():
        overflowed = converted.isinf()
        return overflowed & ~original.isinf() if overflowed.any() else None
    # The round trip alone can be fooled: -1 comes back from uint8 as the int8 -1, and some
    # processors clamp a float that is out of range.
    misfits = converted.to(original.dtype) != original
    misfits |= (converted.double() < 0) != (original.double() < 0)
    if original.is_floating_point():
        misfits |= original.double() >= float(integer_range(converted.dtype)[1] + 1)
    return misfits
