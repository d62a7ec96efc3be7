"""Arrow columns as an input, with no Python object for a number.

These functions give None wherever a cell needs a closer look. `conversion.py` then goes through
the cells, and so finds the value after all, or else names the cell that is at fault.
"""

import contextlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pyarrow import types

from hetero.adapters import ragged
from hetero.data.cells import USUAL_SEPARATOR
from hetero.data.conforming import Value, conform
from hetero.data.input_errors import ElementError
from hetero.spec import InputSpec

Cells = Any
"""A column: an Arrow array, or a list for values that need not have one type."""


def from_arrays(name: str, declared: InputSpec, columns: Sequence[Cells]) -> Value | None:
    """A ragged input whole. Of any other, the cells row after row, along the first axis."""
    if columns and all(isinstance(column, pa.Array) for column in columns):
        with contextlib.suppress(pa.ArrowException, ElementError, OverflowError):
            if declared.ragged:
                return _ragged(name, declared, columns[0])
            return _flat(name, declared, columns)
    return None


def is_text(kind: Any) -> bool:
    return types.is_string(kind) or types.is_large_string(kind)


def is_list(kind: Any) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def listed(cells: Cells) -> list[Any]:
    if isinstance(cells, list):
        return cells
    if is_text(cells.type):  # several times as fast as `to_pylist`
        return cells.to_numpy(zero_copy_only=False).tolist()
    return cells.to_pylist()


def fixed_size_lists(array: np.ndarray) -> Any:
    """A column with a cell for each row, whose type has the rows' shape."""
    column = pa.array(np.ascontiguousarray(array).reshape(-1))
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _flat(name: str, declared: InputSpec, arrays: Sequence[Any]) -> Value | None:
    if declared.dtype == "string":
        return _texts(declared, arrays[0])
    has_labels = declared.classes is not None
    columns: list[Any] = [
        _positions(name, declared, array) if has_labels else _numbers(declared, array)
        for array in arrays
    ]
    if any(column is None or column.shape != columns[0].shape for column in columns):
        return None
    rows, *cell_shape = columns[0].shape
    values = np.stack(columns, 1).reshape(rows * len(columns), *cell_shape)
    if declared.dtype == "float32" and values.dtype == np.float64:
        # By NumPy, which wakes no thread of torch's.
        with np.errstate(over="raise"), contextlib.suppress(FloatingPointError):
            values = values.astype(np.float32)
    return conform(name, declared.model_copy(update={"shape": None, "classes": None}), values)


def _texts(declared: InputSpec, array: Any) -> list[str] | None:
    if not is_text(array.type):
        return None
    array = array.fill_null("") if array.null_count else array
    if declared.missing:
        array = pc.if_else(pc.equal(array, ""), declared.missing, array)
    return listed(array)


def _positions(name: str, declared: InputSpec, array: Any) -> np.ndarray | None:
    """Each distinct label is looked up once."""
    if not (is_text(array.type) or types.is_primitive(array.type)):
        return None
    encoded = array.dictionary_encode("encode")
    flat = declared.model_copy(update={"shape": None, "dtype": "int64"})
    positions: Any = conform(name, flat, encoded.dictionary.to_pylist())
    return positions.numpy()[encoded.indices.to_numpy()]


def _numbers(declared: InputSpec, array: Any) -> np.ndarray | None:
    shape = [len(array)]
    while is_list(array.type):
        if array.null_count or not len(array):
            return None
        lengths = pc.min_max(pc.list_value_length(array)).as_py()
        if lengths["min"] != lengths["max"]:
            return None
        array = array.flatten()
        shape.append(lengths["min"])
    kind, dtype = array.type, getattr(torch, declared.dtype)
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
    if not (is_number or types.is_boolean(kind) or types.is_null(kind)):
        return None
    if not (dtype.is_floating_point or dtype.is_complex):
        array = array.cast(pa.int64())
    elif types.is_decimal(kind):
        array = array.cast(pa.string()).cast(pa.float64())  # which rounds correctly
    elif not types.is_float32(kind):
        array = array.cast(pa.float64(), safe=False)
    if array.null_count:
        if declared.missing is None:
            return None
        array = array.cast(pa.float64()) if types.is_float32(array.type) else array
        array = array.fill_null(declared.missing)
    return array.to_numpy().reshape(shape)


def _ragged(name: str, declared: InputSpec, array: Any) -> Value | None:
    is_written = is_text(array.type)
    if is_written and (array := _split(declared, array)) is None:
        return None
    if not is_list(array.type):
        return None
    items = array.flatten()
    offsets = np.append(0, pc.list_value_length(array).fill_null(0).to_numpy().cumsum())
    if is_written:
        items = pc.utf8_trim_whitespace(items)
        is_filled = pc.not_equal(items, "")
        offsets = np.append(0, is_filled.to_numpy(zero_copy_only=False).cumsum())[offsets]
        items = items.filter(is_filled)
        if declared.dtype != "string" and declared.classes is None:
            if pc.any(pc.match_substring(items, "x", ignore_case=True)).as_py():
                return None  # Arrow would read it as hexadecimal
            items = items.cast(pa.int64() if "int" in declared.dtype else pa.float64())
    item_shape = [-1, *declared.shape[2:]] if declared.shape else None
    flat = declared.model_copy(update={"ragged": False, "shape": item_shape})
    if not len(items) or (values := _flat(name, flat, [items])) is None:
        return None
    if isinstance(values, list):
        return [values[start:stop] for start, stop in pairwise(offsets.tolist())]
    checked: Any = conform(name, flat, values)
    return ragged.jagged(checked, torch.from_numpy(offsets.astype(np.int64)))


def _split(declared: InputSpec, cells: Any) -> Any:
    """None if one may be a written list, or may have another separator."""
    if pc.any(pc.match_substring_regex(cells, r"""^(?:\[|\((?:['"\d)-]|np\.))""")).as_py():
        return None
    if declared.separator is None and pc.any(pc.match_substring_regex(cells, r"[,;\s\pZ]")).as_py():
        return None
    return pc.split_pattern(cells, declared.separator or USUAL_SEPARATOR)
