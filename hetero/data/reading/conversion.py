"""A table's columns as one input, in the type and the shape that the spec declares."""

import math
from collections.abc import Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from hetero.data.cells import conform_written
from hetero.data.conforming import Value, conform, fits_shape
from hetero.data.conversations import add_tools, conversations, without_nulls
from hetero.data.input_errors import error_at, input_error
from hetero.data.reading.arrow_columns import Cells, fixed_size_lists, from_arrays, listed
from hetero.spec import InputSpec


def from_columns(
    name: str, declared: InputSpec, columns: Sequence[Cells], rows: int, is_whole_row: bool
) -> Value:
    """The position in an `ElementError` counts the cells row after row.

    Conversations may be followed by a column of their tools, which it does not count.
    """
    if declared.dtype == "messages":
        cells, *beside = (
            column if isinstance(column, list) else without_nulls(listed(column))
            for column in columns
        )
        found = conversations(name, cells)
        for tools in beside:
            add_tools(name, found, tools)
        return found
    columns = list(map(_with_its_shape, columns))
    value = from_arrays(name, declared, columns)
    if value is None:
        cells = list(chain.from_iterable(zip(*map(_python_cells, columns), strict=True)))
        if len(columns) == 1 and not declared.ragged:
            cells = _without_null_rows(name, declared, cells)
        unshaped = declared if declared.ragged else declared.model_copy(update={"shape": None})
        value = conform_written(name, unshaped, cells)
    if declared.ragged:
        return value
    if isinstance(value, list) or value.ndim == 1:
        shape = _shape_of_table(name, declared, rows, len(columns))
        return value if isinstance(value, list) else value.reshape(shape)
    if not is_whole_row:
        value = value.unflatten(0, (rows, len(columns)))
    return conform(name, declared, value)


def _with_its_shape(column: Cells) -> Cells:
    """Arrow stores a column of tensors flat."""
    if not isinstance(column, pa.FixedShapeTensorArray) or column.null_count:
        return column
    return fixed_size_lists(column.to_numpy_ndarray())


def _without_null_rows(name: str, declared: InputSpec, cells: list[Any]) -> list[Any]:
    """Where one column holds rows of several numbers."""
    sizes = (declared.shape or [])[1:]
    if math.prod(sizes) == 1 or declared.is_list or not any(cell is None for cell in cells):
        return cells
    if declared.missing is None or -1 in sizes:
        fault = "it is null; give the input a `missing` value, and a `shape` with all of its sizes"
        raise error_at(name, ([cell is None for cell in cells].index(True),), fault)
    filler = np.full(sizes, declared.missing).tolist()
    return [filler if cell is None else cell for cell in cells]


def _python_cells(column: Cells) -> list[Any]:
    has_decimals = not isinstance(column, list) and "decimal" in str(column.type)
    return _without_decimals(listed(column)) if has_decimals else listed(column)


def _without_decimals(value: Any) -> Any:
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return list(map(_without_decimals, value)) if isinstance(value, list) else value


def _shape_of_table(name: str, declared: InputSpec, rows: int, width: int) -> list[int]:
    """A row's cells fill the declared dimensions after the first, so 64 can become 8 × 8."""
    if declared.shape is None:
        is_flat = width == 1 and (declared.is_list or not isinstance(declared.columns, list))
        return [rows] if is_flat else [rows, width]
    sizes = declared.shape[1:]
    rest = width // max(math.prod(size for size in sizes if size != -1), 1)
    shape = [rows, *(rest if size == -1 else size for size in sizes)]
    is_filled = sizes.count(-1) <= 1 and math.prod(shape) == rows * width
    if is_filled and fits_shape(shape, declared.shape):
        return shape
    if rows == 1 and -1 not in declared.shape and math.prod(declared.shape) == width:
        return declared.shape
    raise input_error(
        name,
        f"gets {rows} row(s) of {width} column(s), but the spec declares the shape "
        f"{declared.shape}; correct its `columns` or its `shape`",
    )
