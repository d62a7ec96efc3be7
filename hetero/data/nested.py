"""Nested lists, or a tensor, as a tensor of a given type. No value wraps, is cut or overflows.

Lists are flattened level by level, with the loops in C. Left to guess, NumPy would turn a ragged
list into objects, and one long text among numbers into gigabytes of strings.
"""

import math
import struct
from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetero.adapters.types import dtype_name
from hetero.data.input_errors import element_error, input_error

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

_MAX_DIMENSIONS = 64
_SEQUENCES = {list, tuple}
_NUMBERS = {int, float, bool}
_PLAIN = _SEQUENCES | _NUMBERS
_STRUCT_CODES = {torch.float32: "f", torch.float64: "d"}


def flatten(name: str, value: Any) -> tuple[list[int], list[Any], set[type]]:
    """The shape of nested lists, their elements in row-major order, and the types among those."""
    shape: list[int] = []
    level = [value]
    while True:
        types = {*map(type, level)}
        if types <= _NUMBERS:
            return shape, level, types
        if not types <= _PLAIN and any(hasattr(kind, "tolist") for kind in types):
            level = [item.tolist() if hasattr(item, "tolist") else item for item in level]
            types = set(map(type, level))
        if not types & _SEQUENCES:
            return shape, level, types
        if not types <= _SEQUENCES or (len(level) > 1 and len({*map(len, level)}) > 1):
            raise _ragged(name, shape, level)
        if len(shape) == _MAX_DIMENSIONS:
            raise input_error(name, f"is nested more than {_MAX_DIMENSIONS} deep; flatten it")
        shape.append(len(level[0]))
        level = level[0] if len(level) == 1 else list(chain.from_iterable(level))


def from_nested(name: str, value: Any, dtype: torch.dtype, missing: Any = None) -> Tensor:
    """`missing` takes the place of each None and each NaN."""
    shape, elements, types = flatten(name, value)
    if not types <= _NUMBERS:
        elements = [missing if item is None else item for item in elements]
        types = set(map(type, elements))
    if not types <= _NUMBERS:
        elements = [_number(name, shape, index, item, dtype) for index, item in enumerate(elements)]
        types = set(map(type, elements))
    if missing is not None and float in types:
        elements = [missing if item != item else item for item in elements]
    if dtype.is_floating_point or dtype.is_complex:
        return _floating(name, shape, elements, dtype)
    if float in types:
        # Going through doubles would round the large integers among these.
        elements = [_whole(name, shape, index, item, dtype) for index, item in enumerate(elements)]
    wide = np.uint64 if dtype is torch.uint64 else np.int64
    tensor = torch.from_numpy(_array(name, shape, elements, wide, dtype))
    return tensor if tensor.dtype is dtype else narrow(name, tensor, dtype)


def _floating(name: str, shape: list[int], elements: list[Any], dtype: torch.dtype) -> Tensor:
    if elements and (code := _STRUCT_CODES.get(dtype)):
        # Several times quicker than NumPy or torch for the few values of a typical request.
        array = np.empty(shape, code)
        try:
            _packer(len(elements), code)(array, 0, *elements)
            return torch.from_numpy(array)
        except (OverflowError, struct.error):
            pass  # the long way round names the culprit
    wide = _array(name, shape, elements, np.complex128 if dtype.is_complex else np.float64, dtype)
    return narrow(name, torch.from_numpy(wide), dtype)


@lru_cache(maxsize=256)
def _packer(count: int, code: str) -> Callable[..., None]:
    return struct.Struct(f"={count}{code}").pack_into


def _array(
    name: str, shape: list[int], elements: list[Any], wide: type, dtype: torch.dtype
) -> np.ndarray:
    remaining = iter(elements)
    try:
        return np.fromiter(remaining, wide, len(elements)).reshape(shape)
    except OverflowError:
        index = len(elements) - sum(1 for _ in remaining) - 1
        raise element_error(name, shape, index, elements[index], _misfit_reason(dtype)) from None


def _number(name: str, shape: list[int], index: int, item: Any, dtype: torch.dtype) -> Any:
    if isinstance(item, int | float) or (dtype.is_complex and isinstance(item, complex)):
        return item
    if isinstance(item, str) and item in NON_FINITE:
        return NON_FINITE[item]
    reason = 'is not a number; use numbers, "NaN", "Infinity" or "-Infinity"'
    if item is None:
        reason = "is not a number; fill it in, or give the input a `missing` value"
    raise element_error(name, shape, index, item, reason)


def _whole(name: str, shape: list[int], index: int, item: float, dtype: torch.dtype) -> int:
    if isinstance(item, float) and not item.is_integer():
        raise element_error(name, shape, index, item, _misfit_reason(dtype))
    return int(item)


def _ragged(name: str, shape: list[int], level: list[Any]) -> Exception:
    def size(item: Any) -> str:
        return f"has length {len(item)}" if type(item) in _SEQUENCES else "is a single value"

    def place(index: int) -> str:
        return "".join(f"[{step}]" for step in np.unravel_index(index, shape))

    first = size(level[0])
    odd = next(index for index, item in enumerate(level) if size(item) != first)
    return input_error(
        name,
        f"is ragged: {place(0)} {first}, but {place(odd)} {size(level[odd])}; "
        "give every row the same length",
    )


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
            raise element_error(name, tensor.shape, index, element, _misfit_reason(dtype))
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
        misfits |= original.double() >= float(_integer_range(converted.dtype)[1] + 1)
    return misfits


def _integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _misfit_reason(dtype: torch.dtype) -> str:
    """The end of the sentence about an element that this type cannot hold."""
    if dtype is torch.bool:
        return "is not a bool; use true, false, 1 or 0"
    if dtype.is_floating_point or dtype.is_complex:
        return f"is too large for {dtype_name(dtype)}; scale it, or declare a wider type"
    low, high = _integer_range(dtype)
    return f"does not fit {dtype_name(dtype)}; use whole numbers from {low} to {high}"
