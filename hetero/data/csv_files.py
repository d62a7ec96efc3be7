"""CSV files as people save them. Every fault is named by its file, row and column."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from hetero.data.cells import EMPTY_CELL, BadCell, Numbers
from hetero.data.columns import shape_of_table
from hetero.data.conforming import Value, conform
from hetero.data.faults import ElementError
from hetero.data.layout import Layout, find_named_layout, find_unnamed_layout, read_rows, trimmed
from hetero.errors import InputError, UnreadableError
from hetero.spec import InputSpec


@dataclass
class _Selection:
    """The cells of one input, row after row."""

    name: str
    declared: InputSpec
    positions: list[int]
    cells: list[str] = field(default_factory=list)


def read_csv(text: str, inputs: Mapping[str, InputSpec], place: str) -> dict[str, Value]:
    layout, selections = _select_columns(text, inputs, place)
    row_numbers = []
    for number, row in _data_rows(text, layout, place):
        row_numbers.append(number)
        for selection in selections:
            selection.cells += map(row.__getitem__, selection.positions)
    if not row_numbers:
        raise InputError(f"{place}: there are no rows below the header; add the data")

    numeric = [each.cells for each in selections if each.declared.dtype != "string"]
    numbers = Numbers(layout.delimiter, numeric)
    values = {}
    for selection in selections:
        try:
            values[selection.name] = _convert(selection, len(row_numbers), numbers, place)
        except BadCell as bad:
            row_index, column_index = divmod(bad.index, len(selection.positions))
            column = layout.header.names[selection.positions[column_index]]
            raise InputError(
                f"{place}, row {row_numbers[row_index]}, column '{column}': {bad.fault}",
                f"inputs.{selection.name}",
            ) from None
    return values


def _select_columns(
    text: str, inputs: Mapping[str, InputSpec], place: str
) -> tuple[Layout, list[_Selection]]:
    (name, declared), *others = inputs.items()
    may_take_all = not (others or declared.columns or declared.dtype == "string")
    is_wide = declared.shape is not None and any(size != 1 for size in declared.shape[1:])
    named = None if may_take_all and is_wide else find_named_layout(text, inputs, place)
    layout = named or find_unnamed_layout(text, place)
    if layout is None:
        raise InputError(f"{place}: no row can be read; check that it is a CSV file with data")
    header = layout.header
    if may_take_all and not named:
        # All but a column with no name, which is how pandas writes its index.
        every = [position for position, column in enumerate(header.names) if column]
        return layout, [_Selection(name, declared, every)]
    return layout, [_Selection(*item, header.positions(*item)) for item in inputs.items()]


def _data_rows(text: str, layout: Layout, place: str) -> Iterator[tuple[int, list[str]]]:
    names = layout.header.names
    header_cells = None
    number = 0
    try:
        for number, row in enumerate(read_rows(text, layout.delimiter), start=1):
            if number == layout.header_row:
                header_cells = row
            filled = len(trimmed(row))
            # The header comes again where files were joined. A lone cell may be a true value.
            is_header_again = row == header_cells and len(names) > 1
            # In a file of one column, `""` is a missing value rather than a blank row.
            is_blank = not filled and not len(row) == len(names) == 1
            if number <= layout.header_row or is_blank or is_header_again:
                continue
            if len(row) < len(names):
                raise InputError(
                    f"{place}, row {number}, column '{names[len(row)]}': the row ends after "
                    f"{len(row)} of {len(names)} cells; complete it, or remove it"
                )
            if filled > len(names):
                raise InputError(
                    f"{place}, row {number}, column {len(names) + 1}: the row has {filled} cells "
                    f"but there are {len(names)} columns; put quotes round any cell that holds "
                    f"{layout.delimiter!r}"
                )
            yield number, row
    except csv.Error as error:
        raise UnreadableError(
            f"{place}, row {number + 1}: not valid CSV ({error}); check the quotes from there on"
        ) from None


def _convert(selection: _Selection, rows: int, numbers: Numbers, place: str) -> Value:
    name, declared, cells = selection.name, selection.declared, selection.cells
    shape = shape_of_table(name, declared, rows, len(selection.positions), place)
    if declared.dtype == "string":
        if len(selection.positions) > 1:
            raise InputError(f"{place}: input '{name}' holds one text a row; give it one column")
        for index, cell in enumerate(cells):
            if not cell.strip():
                raise BadCell(index, EMPTY_CELL)
        return cells
    dtype = getattr(torch, declared.dtype)
    elements = numbers.read(cells, whole=not (dtype.is_floating_point or dtype.is_complex))
    try:
        flat = conform(name, InputSpec(dtype=declared.dtype), elements)
    except ElementError as error:
        raise BadCell(error.position[0], error.fault) from None
    assert isinstance(flat, torch.Tensor)
    return flat.reshape(shape)
