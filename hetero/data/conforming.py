"""Brings what a caller passes to the type and shape that the spec declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetero.data.input_errors import element_error, input_error
from hetero.data.narrowing import narrow
from hetero.data.nested import flatten, from_nested
from hetero.errors import InputError, did_you_mean
from hetero.spec import InputSpec, PipelineSpec

Value = Tensor | list[str] | list[bytes]


def conform_inputs(
    spec: PipelineSpec, inputs: Mapping[str, Any], needed: Collection[str]
) -> dict[str, Value]:
    """The needed inputs, each conformed. Those declared but not needed are dropped."""
    declared = spec.inputs
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise InputError(
            f"inputs must be a map by name ({', '.join(declared)}), not a {type(inputs).__name__}",
            "inputs",
        )
    for name in inputs:
        if name not in declared:
            raise _unknown_input(spec, name)
    conformed = {}
    for name, input_spec in declared.items():
        if name in needed:
            if name not in inputs:
                raise input_error(name, f"is missing; pass it as {_describe(input_spec)}")
            conformed[name] = conform(name, input_spec, inputs[name])
    return conformed


def declared_input(spec: PipelineSpec, name: str) -> InputSpec:
    """The input's declaration. Raises if the spec has none, naming the nearest."""
    if name not in spec.inputs:
        raise _unknown_input(spec, name)
    return spec.inputs[name]


def _unknown_input(spec: PipelineSpec, key: object) -> InputError:
    name = f"{key!s:.100}"
    hint = did_you_mean(name, spec.inputs) or f"; its inputs are: {', '.join(spec.inputs)}"
    return InputError(f"the pipeline has no input {name!r}{hint}", f"inputs.{name}")


def conform(name: str, declared: InputSpec, value: Any) -> Value:
    """A tensor, an array or nested lists as the declared input. A tensor keeps its autograd."""
    if declared.dtype == "string":
        return _texts(name, declared, value)
    if declared.dtype == "bytes":
        return _files(name, declared, value)
    dtype = getattr(torch, declared.dtype)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = _from_array(value)
    if isinstance(value, Tensor):
        _check_shape(name, declared, value.shape)
        return value if value.dtype is dtype else narrow(name, value, dtype)
    tensor = from_nested(name, value, dtype)
    shape = [*tensor.shape]
    if 0 in shape and declared.shape:  # `[]` cannot say how wide its missing rows are
        shape += [max(size, 0) for size in declared.shape[len(shape) :]]
        tensor = tensor.reshape(shape)
    _check_shape(name, declared, shape)
    return tensor


def _from_array(array: np.ndarray) -> Tensor:
    """Shares the array's memory where torch can, which is not if it is read-only or reversed."""
    if array.dtype.kind == "f" and array.itemsize > 8:
        array = array.astype(np.float64)
    native = np.dtype(array.dtype.str).newbyteorder("=")
    return torch.from_numpy(np.require(array, native, ["C", "W", "A"]).view(native))


def _texts(name: str, declared: InputSpec, value: Any) -> list[str]:
    if isinstance(value, Tensor) and value.shape[:1] != (0,):  # as lists it could take any memory
        raise input_error(name, "is a tensor of numbers, which is not text; pass a list of strings")
    shape, texts, types = flatten(name, [value] if isinstance(value, str) else value)
    if not types <= {str}:
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise element_error(name, shape, index, text, "is not text; pass a list of strings")
    if shape[1:] not in ([], [1]):
        raise input_error(name, f"has shape {shape}; pass a flat list of strings")
    if declared.shape:
        _check_shape(name, declared, [len(texts), *declared.shape[1:]])
    return list(texts)


def _files(name: str, declared: InputSpec, value: Any) -> list[bytes]:
    """A Hugging Face dataset that does not decode a file gives it as a dict."""
    if isinstance(value, Tensor) and value.shape[:1] != (0,):
        raise input_error(name, "is a tensor of numbers; pass a list of files' contents, as bytes")
    if isinstance(value, bytes | bytearray | memoryview):
        value = [bytes(value)]
    shape, items, _ = flatten(name, value)
    files: list[Any] = [item.get("bytes") if isinstance(item, Mapping) else item for item in items]
    for index, file in enumerate(files):
        if not isinstance(file, bytes | bytearray):
            reason = "is not bytes; pass a list of files' contents"
            raise element_error(name, shape, index, items[index], reason)
    if shape[1:] not in ([], [1]):
        raise input_error(name, f"has shape {shape}; pass a flat list of files")
    if declared.shape:
        _check_shape(name, declared, [len(files), *declared.shape[1:]])
    return list(map(bytes, files))


def _check_shape(name: str, declared: InputSpec, shape: Sequence[int]) -> None:
    if declared.shape is None or fits_shape(shape, declared.shape):
        return
    one_row = bool(declared.shape) and fits_shape(shape, declared.shape[1:])
    fix = "wrap a single row in a batch of one" if one_row else "reshape it"
    raise input_error(
        name, f"has shape {list(shape)}, but the spec declares {declared.shape}; {fix}"
    )


def fits_shape(shape: Sequence[int], declared: Sequence[int]) -> bool:
    if len(shape) != len(declared):
        return False
    for size, wanted in zip(shape, declared, strict=True):
        if size != wanted and wanted != -1:
            return False
    return True


def _describe(declared: InputSpec) -> str:
    return declared.dtype + ("" if declared.shape is None else f" of shape {declared.shape}")
