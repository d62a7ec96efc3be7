"""Brings what a caller passes to the type and shape that the spec declares."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetero.adapters import ragged
from hetero.data.conversations import conversations, is_conversation
from hetero.data.input_errors import ElementError, element_error, error_at, input_error
from hetero.data.jsonable import to_array
from hetero.data.labels import positions_of
from hetero.data.nested import flatten, from_nested, narrow
from hetero.errors import InputError, did_you_mean
from hetero.spec import InputSpec, PipelineSpec

Value = Tensor | list[Any]
"""A list holds a text, a file, a conversation or a list of texts for each row."""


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
    if declared.ragged:
        return _ragged_rows(name, declared, value)
    if ragged.is_jagged(value):
        raise input_error(name, "is a nested tensor; declare it with `ragged: true`, or pad it")
    if declared.dtype == "string":
        return as_texts(name, declared, value)
    if declared.dtype == "bytes":
        return _files(name, declared, value)
    if declared.dtype == "messages":
        return _conversations(name, declared, value)
    dtype = getattr(torch, declared.dtype)
    if declared.classes is not None:
        is_labels = not isinstance(value, Tensor)
        value = positions_of(name, declared, value, dtype)
        if is_labels and value.dim() == 1 and (declared.shape or [])[1:] == [1]:
            value = value[:, None]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = _from_array(value)
    if isinstance(value, Tensor):
        _check_shape(name, declared, value.shape)
        if declared.missing is not None and value.is_floating_point():
            value = _without_nan(value, declared.missing)
        return value if value.dtype is dtype else narrow(name, value, dtype)
    tensor = from_nested(name, value, dtype, declared.missing)
    shape = [*tensor.shape]
    if 0 in shape and declared.shape:  # `[]` cannot say how wide its missing rows are
        shape += [max(size, 0) for size in declared.shape[len(shape) :]]
        tensor = tensor.reshape(shape)
    _check_shape(name, declared, shape)
    return tensor


def _without_nan(tensor: Tensor, missing: Any) -> Tensor:
    """pandas and Ray Data put NaN for a null. NumPy looks first, since it wakes no thread."""
    if tensor.layout is not torch.strided or (
        tensor.is_cpu and not np.isnan(to_array(tensor)).any()
    ):
        return tensor
    return tensor.masked_fill(tensor.isnan(), missing)


def _from_array(array: np.ndarray) -> Tensor:
    """Shares the array's memory where torch can, which is not if it is read-only or reversed."""
    if array.dtype.kind == "f" and array.itemsize > 8:
        array = array.astype(np.float64)
    native = np.dtype(array.dtype.str).newbyteorder("=")
    return torch.from_numpy(np.require(array, native, ["C", "W", "A"]).view(native))


def _ragged_rows(name: str, declared: InputSpec, value: Any) -> Value:
    """Its items are conformed as one flat input, and then divided into their rows again."""
    if declared.dtype == "string" and _are_lists_of_texts(value, declared):
        return list(value)
    item_shape = [-1, *declared.shape[2:]] if declared.shape else None
    flat = declared.model_copy(update={"ragged": False, "shape": item_shape})
    items, offsets = _items_and_offsets(name, value)
    try:
        items = conform(name, flat, items)
    except ElementError as error:
        row = int((offsets <= error.position[0]).sum()) - 1
        position = row, error.position[0] - int(offsets[row]), *error.position[1:]
        raise error_at(name, position, error.fault) from None
    if isinstance(items, Tensor):
        return ragged.jagged(items, offsets)
    return [items[start:stop] for start, stop in pairwise(offsets.tolist())]


def _are_lists_of_texts(rows: Any, declared: InputSpec) -> bool:
    """With nothing to fill in."""
    if type(rows) is not list or {*map(type, rows)} != {list}:
        return False
    items = list(chain.from_iterable(rows))
    return {*map(type, items)} <= {str} and not (declared.missing and "" in items)


def _items_and_offsets(name: str, value: Any) -> tuple[Any, Tensor]:
    if ragged.is_jagged(value):
        return ragged.parts_of(value)
    if isinstance(value, Tensor) and value.dim() > 1:
        offsets = torch.arange(len(value) + 1, device=value.device) * value.size(1)
        return value.flatten(0, 1), offsets
    fix = "pass a list of items for each row"
    rows = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(rows, list | tuple):
        raise input_error(name, f"is declared ragged, but is a {type(value).__name__}; {fix}")
    are_tensors = all(isinstance(row, Tensor) and row.dim() for row in rows)
    if are_tensors and len({(row.shape[1:], row.dtype, row.device) for row in rows}) == 1:
        return torch.cat(rows), torch.tensor([0, *accumulate(map(len, rows))])  # with their graph
    rows = [() if _is_null(e) else e.tolist() if hasattr(e, "tolist") else e for e in rows]
    for index, row in enumerate(rows):
        if not isinstance(row, list | tuple):
            raise element_error(name, [len(rows)], index, row, f"is not a list; {fix}")
    return list(chain.from_iterable(rows)), torch.tensor([0, *accumulate(map(len, rows))])


def as_texts(name: str, declared: InputSpec, value: Any) -> list[str]:
    """Of a `string` input, or of the texts that stand for a `bytes` input's files."""
    if isinstance(value, Tensor) and value.shape[:1] != (0,):  # as lists it could take any memory
        raise input_error(name, "is a tensor of numbers, which is not text; pass a list of strings")
    if type(value) is list and (types := {*map(type, value)}) == {str}:  # the usual batch
        shape, texts = [len(value)], value
    else:
        shape, texts, types = flatten(name, [value] if isinstance(value, str) else value)
    if declared.missing and "" in texts:
        texts = [declared.missing if type(text) is str and not text else text for text in texts]
    if not types <= {str}:
        if declared.dtype == "string":
            texts = [declared.missing or "" if _is_null(text) else text for text in texts]
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise element_error(name, shape, index, text, "is not text; pass a list of strings")
    _check_is_flat(name, declared, shape, "strings")
    return list(texts)


def _is_null(item: Any) -> bool:
    """Among texts, pandas has NaN for one."""
    return item is None or (isinstance(item, float) and math.isnan(item))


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
    _check_is_flat(name, declared, shape, "files")
    return list(map(bytes, files))


def _conversations(name: str, declared: InputSpec, value: Any) -> list[Any]:
    """A lone conversation is a batch of one, as a lone text is."""
    if hasattr(value, "tolist") and not isinstance(value, Tensor):
        value = value.tolist()
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        fix = "pass a list of conversations, each a list of {role, content}"
        raise input_error(name, f"is a {type(value).__name__}; {fix}")
    rows = [value] if is_conversation(value) else value
    _check_is_flat(name, declared, [len(rows)], "conversations")
    return conversations(name, rows)


def _check_is_flat(name: str, declared: InputSpec, shape: list[int], items: str) -> None:
    if shape[1:] not in ([], [1]):
        raise input_error(name, f"has shape {shape}; pass a flat list of {items}")
    if declared.shape:
        _check_shape(name, declared, [math.prod(shape), *declared.shape[1:]])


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
    if declared.ragged:
        return f"a list of {declared.dtype} items for each row"
    return declared.dtype + ("" if declared.shape is None else f" of shape {declared.shape}")
