"""Results as JSON: a tensor is nested lists, and a value that is not finite is a string."""

import base64
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import orjson
import torch
from torch import Tensor

from hetero.adapters import ragged
from hetero.errors import ConversionError

_SMALL = 256


def to_jsonable(value: Any) -> Any:
    """Plain lists, dicts, numbers and strings, which any JSON encoder takes."""
    return _convert(value, np.ndarray.tolist)


def dump_json(value: Any) -> bytes:
    """The JSON of `to_jsonable(value)`, without a Python object for each element."""
    # Most answers are small and finite. orjson writes null for a number that is not.
    try:
        text = orjson.dumps(value, _small_tensor_as_lists, orjson.OPT_PASSTHROUGH_DATACLASS)
        if b"null" not in text:
            return text
    except orjson.JSONEncodeError:
        pass
    return orjson.dumps(_convert(value, _for_orjson), option=orjson.OPT_SERIALIZE_NUMPY)


def _small_tensor_as_lists(value: Any) -> Any:
    if isinstance(value, Tensor) and value.layout is torch.strided and value.numel() <= _SMALL:
        return value.tolist()
    raise TypeError


def _for_orjson(array: np.ndarray) -> Any:
    if array.size <= _SMALL:
        return array.tolist()
    # As doubles, so that a client reads the very same value whatever type it parses into.
    return np.ascontiguousarray(array, np.float64 if array.dtype.kind == "f" else None)


def _convert(value: Any, finite_array: Callable[[np.ndarray], Any]) -> Any:
    if isinstance(value, Tensor):
        value = list(ragged.rows_of(value)) if value.is_nested else to_array(value)
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biu" or (array.dtype.kind == "f" and np.isfinite(array).all()):
            return finite_array(array)
        value = array.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else _spell(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, complex):
        value = [value.real, value.imag]
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _convert(part, finite_array) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_convert(part, finite_array) for part in value]
    raise ConversionError(
        f"a {type(value).__name__} cannot be written as JSON; make the output a tensor, "
        "or a tuple or dict of tensors"
    )


def to_array(tensor: Tensor) -> np.ndarray:
    """The tensor's values. Types that NumPy lacks, such as bfloat16, widen exactly."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype is not torch.float16:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _spell(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"
