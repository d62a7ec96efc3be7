"""Reads a table into a pipeline's inputs. Every error names its file, row and column."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from hetero.data.batches import Batch
from hetero.data.cells import USUAL_SEPARATOR, conform_written
from hetero.data.conforming import Value, conform
from hetero.data.input_errors import ElementError
from hetero.data.pieces import WHOLE, Limits, Piece
from hetero.data.streams import DataFile
from hetero.data.tables.columns import shape_of_table
from hetero.data.tables.data_rows import DataRows
from hetero.data.tables.layout import Layout, find_layout
from hetero.data.tables.numbers import BadCell, NotANumber, NumberParser, examples_of_marks
from hetero.data.tables.options import TableOptions
from hetero.data.tables.rows import TableText
from hetero.errors import InputError, UserError
from hetero.spec import InputSpec


@dataclass
class _Selection:
    """The cells of one input or kept column, row after row."""

    name: str
    declared: InputSpec
    positions: list[int]
    cells: list[str] = field(default_factory=list)

    def of_rows(self, start: int, stop: int) -> "_Selection":
        width = len(self.positions)
        return replace(self, cells=self.cells[start * width : stop * width])


@dataclass
class _Rows:
    inputs: list[_Selection]
    kept: list[_Selection]
    numbers: list[int] = field(default_factory=list)
    faults: dict[int, UserError] = field(default_factory=dict)


_TEXT = InputSpec(dtype="string")
_NULLS = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N", "?"}
_SEARCH_LIMITS = Limits(4096, 1 << 20)


class CsvFile:
    def __init__(
        self,
        file: DataFile,
        inputs: Mapping[str, InputSpec],
        keep: Sequence[str],
        options: TableOptions,
    ) -> None:
        self._folder = file.path.parent
        self._file_inputs = [name for name, each in inputs.items() if each.dtype == "bytes"]
        self._declared = inputs
        has_bars = any(e.ragged and e.separator in (None, USUAL_SEPARATOR) for e in inputs.values())
        inputs = {name: _as_written(declared) for name, declared in inputs.items()}
        table = self._table = TableText(file.lines, str(file.path), options, has_bars)
        layout = self._layout = find_layout(table, inputs, keeps_cells=bool(keep))
        self._kept = [
            _Selection(each, _TEXT, [layout.header.position_to_keep(each)]) for each in keep
        ]
        self._inputs = [
            _Selection(*item, _positions(table, layout, *item)) for item in inputs.items()
        ]
        if layout.takes_all:
            self._leave_out_kept(self._inputs[0])

    def pieces(self, limits: Limits) -> Iterator[Piece]:
        for rows in self._cut(limits):
            yield Piece(
                len(rows.numbers),
                partial(self._place, rows),
                partial(self._convert, rows, limits == WHOLE),
                {each.name: each.cells for each in rows.kept},
                {each.name: each.cells for each in rows.inputs if each.name in self._file_inputs},
                self._folder,
                rows.faults,
            )

    def _leave_out_kept(self, only: _Selection) -> None:
        """An input that takes every column does not take an id, unless its shape needs them all."""
        shape = only.declared.shape
        if not shape or math.prod(shape[1:]) != len(only.positions):
            only.positions = sorted(set(only.positions) - _columns_of(self._kept))

    def _cut(self, limits: Limits) -> Iterator[_Rows]:
        texts = [each for each in self._inputs if each.declared.dtype == "string"]
        numeric = _columns_of([each for each in self._inputs if each.declared.dtype != "string"])
        data_rows = DataRows(self._table, self._layout, _columns_of(texts), numeric)
        width, rows, size = self._layout.width, None, 0
        for row in data_rows:
            if rows is None or len(rows.numbers) >= limits.rows or size >= limits.bytes:
                if rows is not None:
                    yield rows
                rows, size = _Rows(_emptied(self._inputs), _emptied(self._kept)), 0
                selections = [*rows.inputs, *rows.kept]
            cells = row.cells
            if len(cells) != width and (fault := data_rows.fault_in_width(row)):
                if limits == WHOLE:
                    raise fault
                rows.faults[len(rows.numbers)], cells = fault, [""] * width
            rows.numbers.append(row.number)
            size += sum(map(len, row.lines))
            for selection in selections:
                selection.cells += map(cells.__getitem__, selection.positions)
        if rows is None:
            raise InputError(
                f"{self._table.place}: there are no rows below the header; "
                "add the data, or pass --no-header if the only row is data"
            )
        yield rows

    def _place(self, rows: _Rows, row: int) -> str:
        return f"{self._table.place}, row {rows.numbers[row]}"

    @cached_property
    def _examples_of_marks(self) -> list[str]:
        found: dict[tuple[str | None, bool], str] = {}
        for rows in self._cut(_SEARCH_LIMITS):
            for each in (each for each in rows.inputs if each.declared.dtype != "string"):
                examples_of_marks(each.cells, found)
        return list(found.values())

    def _convert(self, rows: _Rows, is_whole: bool, start: int, stop: int) -> Batch:
        layout, values = self._layout, {}
        numeric = [each.cells for each in rows.inputs if each.declared.dtype != "string"]
        numbers = NumberParser(
            numeric if is_whole or not numeric else [self._examples_of_marks],
            layout.dialect.delimiter,
            self._table.options,
            is_one_column=layout.width == 1,
            has_header=layout.header_row is not None,
        )
        for selection in rows.inputs:
            if selection.name in self._file_inputs:  # the piece reads the files
                _check_is_one_column(selection, self._table.place)
                continue
            try:
                part = selection.of_rows(start, stop)
                part.declared = self._declared[part.name]
                values[selection.name] = _convert(part, stop - start, numbers, self._table.place)
            except BadCell as bad:
                row, column_index = divmod(bad.index, len(selection.positions))
                column = layout.header.names[selection.positions[column_index]]
                is_first = [each.number for each in layout.first_rows[:1]] == [
                    rows.numbers[start + row]
                ]
                may_be_name = isinstance(bad, NotANumber) and is_first and not layout.header_row
                advice = ", or pass --header if that row names the columns" if may_be_name else ""
                raise InputError(
                    f"{self._place(rows, start + row)}, column '{column:.60}': {bad.fault}{advice}",
                    f"inputs.{selection.name}",
                ) from None
        return values


def _as_written(declared: InputSpec) -> InputSpec:
    """Paths, labels and a row's items are all texts in a table."""
    if declared.ragged:
        return InputSpec(dtype="string", columns=declared.columns)
    is_text = declared.is_written_as_text
    return declared.model_copy(update={"dtype": "string"}) if is_text else declared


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


def _emptied(selections: list[_Selection]) -> list[_Selection]:
    return [replace(each, cells=[]) for each in selections]


def _columns_of(selections: list[_Selection]) -> set[int]:
    return {position for selection in selections for position in selection.positions}


def _check_is_one_column(selection: _Selection, place: str) -> None:
    if (width := len(selection.positions)) > 1:
        raise InputError(
            f"{place}: input '{selection.name}' holds one text a row, but gets {width} columns; "
            "give it one in `columns`, or pass --delimiter none if each line is one text",
            f"inputs.{selection.name}",
        )


def _convert(selection: _Selection, rows: int, numbers: NumberParser, place: str) -> Value:
    name, declared, width = selection.name, selection.declared, len(selection.positions)
    if declared.is_list or declared.ragged:
        _check_is_one_column(selection, place)
    elements: list[Any] = selection.cells
    try:
        if declared.ragged:
            return conform_written(name, declared, elements)
        if not declared.is_written_as_text:
            # Before the shape, as a wrong delimiter spoils that too, and shows best in a cell.
            elements = _numbers_in(elements, declared, numbers)
        shape = shape_of_table(name, declared, rows, width, place)
        flat = conform(name, declared.model_copy(update={"shape": None}), elements)
    except ElementError as error:
        raise BadCell(error.position[0], error.fault) from None
    return flat if isinstance(flat, list) else flat.reshape(shape)


def _numbers_in(cells: list[str], declared: InputSpec, numbers: NumberParser) -> list[Any]:
    dtype = getattr(torch, declared.dtype)
    whole = not (dtype.is_floating_point or dtype.is_complex)
    if declared.missing is None:
        return numbers.read(cells, whole)
    gaps = [index for index, cell in enumerate(cells) if cell.strip() in _NULLS]
    cells = cells.copy()
    for index in gaps:
        cells[index] = "0"
    elements: list[Any] = numbers.read(cells, whole)
    for index in gaps:
        elements[index] = declared.missing
    return elements
