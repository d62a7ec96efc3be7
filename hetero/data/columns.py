"""The one way from a table's columns to a pipeline's inputs, whatever file they came from."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from hetero.data.batches import Batch
from hetero.data.cells import conform_written
from hetero.data.conforming import Value, conform
from hetero.data.input_errors import ElementError
from hetero.data.tables.columns import shape_of_table
from hetero.data.tables.numbers import BadCell, NumberParser
from hetero.data.whole_columns import from_arrays, is_text, texts_in
from hetero.errors import InputError
from hetero.spec import InputSpec

Cells = Any
"""An Arrow array; or a list, for JSON values that need not have one type."""


class Selection(NamedTuple):
    """The columns of one input."""

    name: str
    declared: InputSpec
    columns: Sequence[Cells]
    labels: Sequence[str]  # of those, as an error names them
    is_whole_row: bool = False  # its one column holds each row in its own shape


class Conversion(NamedTuple):
    """Of some consecutive rows of one file."""

    selections: Sequence[Selection]
    file: str
    place: Callable[[int], str]
    numbers: NumberParser | None = None  # if its cells are all texts
    advise: Callable[[int, BadCell], str] = lambda row, bad: ""

    def convert(self, start: int, stop: int) -> Batch:
        values = {}
        for selection in self.selections:
            part = selection._replace(columns=[each[start:stop] for each in selection.columns])
            place = self.place(start) if stop - start == 1 else self.file
            try:
                values[part.name] = _convert(part, stop - start, self.numbers, place)
            except BadCell as bad:
                row, column = divmod(bad.index, len(part.columns))
                raise InputError(
                    f"{self.place(start + row)}, {part.labels[column]}: {bad.fault}"
                    + self.advise(start + row, bad),
                    f"inputs.{part.name}",
                ) from None
        return values


def listed(cells: Cells) -> list[Any]:
    if isinstance(cells, list):
        return cells
    return texts_in(cells) if is_text(cells.type) else cells.to_pylist()


def constant(value: Any, count: int) -> Any:
    kind = pa.int32() if type(value) is int else pa.string() if value is not None else None
    return pa.repeat(pa.scalar(value, kind), count)


def check_is_one_column(name: str, width: int, place: str) -> None:
    if width > 1:
        raise InputError(
            f"{place}: input '{name}' holds one text a row, but gets {width} columns; "
            "give it one in `columns`, or pass --delimiter none if each line is one text",
            f"inputs.{name}",
        )


def _convert(selection: Selection, rows: int, numbers: NumberParser | None, place: str) -> Value:
    name, declared, columns = selection[:3]
    if declared.is_list or declared.ragged:
        check_is_one_column(name, len(columns), place)
    numbers = None if declared.is_written_as_text else numbers
    arrays = [numbers.read_column(each, declared) for each in columns] if numbers else columns
    value = None
    if arrays and all(isinstance(each, pa.Array) for each in arrays):
        value = from_arrays(name, declared, arrays)
    try:
        value = _from_cells(name, declared, columns, numbers) if value is None else value
    except ElementError as error:
        raise BadCell(error.position[0], error.fault) from None
    except InputError as error:
        raise InputError(f"{place}: {error}", error.field) from None
    if declared.ragged:
        return value
    if isinstance(value, list) or value.ndim == 1:
        shape = shape_of_table(name, declared, rows, len(columns), place)
        return value if isinstance(value, list) else value.reshape(shape)
    if not selection.is_whole_row:
        value = value.unflatten(0, (rows, len(columns)))
    try:
        return conform(name, declared, value)
    except InputError as error:
        raise InputError(f"{place}: {error}", error.field) from None


def _from_cells(
    name: str, declared: InputSpec, columns: Sequence[Cells], numbers: NumberParser | None
) -> Value:
    cells = list(chain.from_iterable(zip(*map(_plain, columns), strict=True)))
    if declared.ragged:
        return conform_written(name, declared, cells)
    if numbers is not None:
        cells = numbers.read_cells(cells, declared)
    return conform(name, declared.model_copy(update={"shape": None}), cells)


def _plain(column: Cells) -> list[Any]:
    has_decimals = not isinstance(column, list) and "decimal" in str(column.type)
    return _without_decimals(listed(column)) if has_decimals else listed(column)


def _without_decimals(value: Any) -> Any:
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return list(map(_without_decimals, value)) if isinstance(value, list) else value
