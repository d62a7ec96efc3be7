"""Reads a table of delimited text into pieces. Every error names its file, row and column."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from hetero.data.cells import USUAL_SEPARATOR
from hetero.data.input_errors import NoRows
from hetero.data.reading.delimited.blocks import plain_blocks
from hetero.data.reading.delimited.data_rows import DataRows
from hetero.data.reading.delimited.layout import find_layout
from hetero.data.reading.delimited.numbers import NumberParser, decimal_marks_in
from hetero.data.reading.delimited.rows import TableText
from hetero.data.reading.files import DataFile
from hetero.data.reading.header import Header
from hetero.data.reading.pieces import Piece, Reading, numbered
from hetero.data.reading.selection import Selection
from hetero.errors import InputError, UserError
from hetero.spec import InputSpec
from hetero.spec.inputs import TOOLS

FirstColumns = dict[str, tuple[Header, list[int]]]
"""For each input that takes its columns by their place: those that it has in the first file."""


class _Rows(NamedTuple):
    cells: Mapping[int, Any]  # an Arrow array of texts, by the column's position
    numbers: Sequence[int]
    faults: Mapping[int, UserError]


class CsvFile:
    def __init__(self, file: DataFile, reading: Reading, first_columns: FirstColumns) -> None:
        self._file, self._limits, self._first_columns = file, reading.limits, first_columns
        separators = [declared.separator for declared in reading.inputs.values() if declared.ragged]
        has_bars = None in separators or USUAL_SEPARATOR in separators
        inputs = {name: _as_written(declared) for name, declared in reading.inputs.items()}
        table = self._table = TableText(file.lines, str(file.path), reading.options, has_bars)
        layout = self._layout = find_layout(table, inputs, keeps_cells=bool(reading.keep))
        partitions = {
            key: part for key, part in file.partitions.items() if not layout.header.has(key)
        }
        header = self._header = layout.header.followed_by(list(partitions))
        self._kept = {column: header.position_to_keep(column) for column in reading.keep}
        positions = {name: self._positions_of(name, declared) for name, declared in inputs.items()}
        self._texts, self._numeric = set[int](), set[int]()
        for name, declared in inputs.items():
            of_its_kind = self._texts if declared.dtype == "string" else self._numeric
            of_its_kind.update(position for position in positions[name] if position < layout.width)
        numbers = NumberParser(
            cache(self._decimal_marks),
            layout.dialect.delimiter,
            reading.options,
            is_one_column=layout.width == 1,
            has_header=layout.header_row is not None,
        )
        self._selection = Selection(
            reading,
            file.path,
            file.path.parent,
            positions,
            self._kept,
            lambda position: f"column '{header.names[position]:.60}'",
            dict(enumerate(partitions.values(), layout.width)),
            parse_numbers=numbers.parse,
            tools=header.names.index(TOOLS) if TOOLS in header.names else None,
        )

    @property
    def has_header(self) -> bool:
        return bool(self._layout.header_row)

    def pieces(self) -> Iterator[Piece]:
        for cells, numbers, faults in self._read(self._selection.wanted):
            place = numbered(self._file.path, "row", numbers)
            yield self._selection.piece(cells, len(numbers), place, faults)

    def _positions_of(self, name: str, declared: InputSpec) -> list[int]:
        layout = self._layout
        if not (layout.takes_all or self._header.is_range(declared)):
            return self._header.positions(name, declared)
        find = self._as_in_first_file if layout.header_row else self._by_place
        positions = find(name, declared)
        for position in range(min(positions, default=0), max(positions, default=0)):
            if not self._header.names[position]:
                self._check_is_empty(position)
        return positions

    def _by_place(self, name: str, declared: InputSpec) -> list[int]:
        if not self._layout.takes_all:
            return self._header.positions(name, declared)
        # All but those with no name: pandas writes its index so, at the left.
        named = [position for position, column in enumerate(self._layout.header.names) if column]
        if declared.shape and math.prod(declared.shape[1:]) == len(named):
            return named
        return [position for position in named if position not in self._kept.values()]  # no id

    def _as_in_first_file(self, name: str, declared: InputSpec) -> list[int]:
        header = self._header
        if name not in self._first_columns:
            self._first_columns[name] = header, self._by_place(name, declared)
        first, positions = self._first_columns[name]
        if first.names == header.names:
            return positions
        found = [header.position(first.names[position], name) for position in positions]
        own = []
        with suppress(InputError):  # as for a range whose ends have changed places
            own = [header.names[position] for position in self._by_place(name, declared)]
        if unknown := [column for column in own if not first.has(column)]:
            raise InputError(
                f"{header.place}: input '{name}' would take the column '{unknown[0]:.60}', which "
                f"{first.place} lacks; list the input's `columns`",
                f"inputs.{name}.columns",
            )
        return found

    def _check_is_empty(self, position: int) -> None:
        for row in self._layout.first_rows:
            if "".join(row.cells[position : position + 1]).strip():
                raise self._table.error(
                    row,
                    f"column {position + 1} holds a value but has no name, so it would be left "
                    "out; name it, or list the input's `columns`",
                )

    def _read(self, positions: list[int]) -> Iterator[_Rows]:
        """pyarrow parses as far as the file is plain, and Python the rest."""
        layout, done = self._layout, 0
        first = 1 + (layout.after.number if layout.after else self._table.first_line)
        for batch in self._regrouped(plain_blocks(self._file, self._table, layout, positions)):
            numbers = range(first + done, first + done + len(batch))
            yield _Rows({position: batch[str(position)] for position in positions}, numbers, {})
            done += len(batch)
        if not self._file.is_plain_table:
            for rows in self._read_in_python(positions, done):
                yield rows
                done += len(rows.numbers)
        if not done:
            raise NoRows(
                f"{self._table.place}: there are no rows below the header; "
                "add the data, or pass --no-header if the only row is data"
            )

    def _regrouped(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The same rows, as many at a time as the limits allow."""
        most_rows, most_bytes = self._limits
        waiting: list[Any] = []
        for batch in batches:
            waiting.append(batch)
            size = sum(part.nbytes for part in waiting)
            if sum(map(len, waiting)) >= most_rows or size >= most_bytes:
                whole = pa.concat_batches(waiting)
                stop = len(whole) // most_rows * most_rows or len(whole)
                yield from (whole[start : start + most_rows] for start in range(0, stop, most_rows))
                waiting = [whole[stop:]]
        if sum(map(len, waiting)):
            yield pa.concat_batches(waiting)

    def _read_in_python(self, positions: list[int], done: int) -> Iterator[_Rows]:
        data_rows = DataRows(self._table, self._layout, self._texts, self._numeric)
        remaining, width = islice(data_rows, done, None), self._layout.width
        while True:
            rows, numbers, faults, size = [], list[int](), dict[int, UserError](), 0
            for row in remaining:
                if len(row.cells) != width and (fault := data_rows.fault_in_width(row)):
                    faults[len(numbers)], row.cells = fault, [""] * width
                rows.append(row.cells)
                numbers.append(row.number)
                size += sum(map(len, row.lines))
                if len(numbers) >= self._limits.rows or size >= self._limits.bytes:
                    break
            if not numbers:
                return
            cells = {at: pa.array([row[at] for row in rows], pa.string()) for at in positions}
            yield _Rows(cells, numbers, faults)

    def _decimal_marks(self) -> set[str]:
        """Those that the whole file's numbers show."""
        marks: set[str] = set()
        for rows in self._read(list(self._numeric)):
            marks = marks.union(*map(decimal_marks_in, rows.cells.values()))
        return marks


def _as_written(declared: InputSpec) -> InputSpec:
    """Paths, labels and a row's items are all texts in a table."""
    if declared.ragged:
        return InputSpec(dtype="string", columns=declared.columns)
    is_text = declared.is_written_as_text
    return declared.model_copy(update={"dtype": "string"}) if is_text else declared
