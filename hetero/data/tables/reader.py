"""Reads a table into a pipeline's inputs. Every error names its file, row and column."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from hetero.data.conforming import Value, conform
from hetero.data.input_errors import ElementError
from hetero.data.tables.columns import shape_of_table
from hetero.data.tables.data_rows import DataRows
from hetero.data.tables.layout import Layout, find_layout
from hetero.data.tables.numbers import BadCell, NotANumber, NumberParser
from hetero.data.tables.options import TableOptions
from hetero.data.tables.rows import TableText
from hetero.errors import InputError
from hetero.spec import InputSpec


@dataclass
class _Selection:
    """The cells of one input, row after row."""

    name: str
    declared: InputSpec
    positions: list[int]
    cells: list[str] = field(default_factory=list)


def read_csv(
    text: str, inputs: Mapping[str, InputSpec], place: str, options: TableOptions
) -> dict[str, Value]:
    table = TableText(text, place, options)
    layout = find_layout(table, inputs)
    selections = [_Selection(*item, _positions(table, layout, *item)) for item in inputs.items()]
    texts = [each for each in selections if each.declared.dtype == "string"]
    numeric = [each for each in selections if each.declared.dtype != "string"]
    row_numbers = []
    for row in DataRows(table, layout, _columns_of(texts), _columns_of(numeric)):
        row_numbers.append(row.number)
        for selection in selections:
            selection.cells += map(row.cells.__getitem__, selection.positions)
    if not row_numbers:
        raise InputError(
            f"{place}: there are no rows below the header; "
            "add the data, or pass --no-header if the only row is data"
        )

    numbers = NumberParser(
        [each.cells for each in numeric],
        layout.dialect.delimiter,
        options,
        is_one_column=layout.width == 1,
        has_header=layout.header_row is not None,
    )
    values = {}
    for selection in selections:
        try:
            values[selection.name] = _convert(selection, len(row_numbers), numbers, place)
        except BadCell as bad:
            row_index, column_index = divmod(bad.index, len(selection.positions))
            column = layout.header.names[selection.positions[column_index]]
            may_be_name = isinstance(bad, NotANumber) and not (row_index or layout.header_row)
            advice = ", or pass --header if that row names the columns" if may_be_name else ""
            raise InputError(
                f"{place}, row {row_numbers[row_index]}, column '{column:.60}': "
                f"{bad.fault}{advice}",
                f"inputs.{selection.name}",
            ) from None
    return values


def _positions(table: TableText, layout: Layout, name: str, declared: InputSpec) -> list[int]:
    names = layout.header.names
    if layout.takes_all:
        # All but those with no name: pandas writes its index so, at the left.
        positions = [position for position, column in enumerate(names) if column]
    else:
        positions = layout.header.positions(name, declared)
    if positions and not isinstance(declared.columns, list):
        for position in range(positions[0], positions[-1]):
            if not names[position]:
                _check_is_empty(table, layout, position)
    return positions


def _check_is_empty(table: TableText, layout: Layout, position: int) -> None:
    for row in layout.first_rows:
        if "".join(row.cells[position : position + 1]).strip():
            raise table.error(
                row,
                f"column {position + 1} holds a value but has no name, so it would be left out; "
                "name it, or list the input's `columns`",
            )


def _columns_of(selections: list[_Selection]) -> set[int]:
    return {position for selection in selections for position in selection.positions}


def _convert(selection: _Selection, rows: int, numbers: NumberParser, place: str) -> Value:
    name, declared, cells = selection.name, selection.declared, selection.cells
    width = len(selection.positions)
    if declared.dtype == "string":
        if width > 1:
            raise InputError(
                f"{place}: input '{name}' holds one text a row, but gets {width} columns; "
                "give it one in `columns`, or pass --delimiter none if each line is one text",
                f"inputs.{name}",
            )
        shape_of_table(name, declared, rows, width, place)
        return cells
    dtype = getattr(torch, declared.dtype)
    # Before the shape, as a wrong delimiter spoils that too, and shows best in a cell.
    elements = numbers.read(cells, whole=not (dtype.is_floating_point or dtype.is_complex))
    shape = shape_of_table(name, declared, rows, width, place)
    try:
        flat = conform(name, InputSpec(dtype=declared.dtype), elements)
    except ElementError as error:
        raise BadCell(error.position[0], error.fault) from None
    assert isinstance(flat, torch.Tensor)
    return flat.reshape(shape)
