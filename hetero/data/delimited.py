"""Reads a table of delimited text into pieces. Every error names its file, row and column."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from hetero.data.cells import USUAL_SEPARATOR
from hetero.data.columns import Conversion, Selection, check_is_one_column, constant, listed
from hetero.data.pieces import WHOLE, Limits, Piece, Reading
from hetero.data.streams import DataFile
from hetero.data.tables.blocks import plain_blocks
from hetero.data.tables.columns import FirstColumns, Header
from hetero.data.tables.data_rows import DataRows
from hetero.data.tables.layout import Layout, find_layout
from hetero.data.tables.numbers import (
    BadCell,
    NotANumber,
    NumberParser,
    bytes_in,
    examples_of_marks,
)
from hetero.data.tables.rows import TableText
from hetero.errors import InputError, UserError
from hetero.spec import InputSpec

_MOST = Limits(1 << 20, 256 << 20)  # in one Arrow array
_SEARCH_LIMITS = Limits(1 << 16, 4 << 20)


class _Rows(NamedTuple):
    cells: Mapping[int, Any]  # an Arrow array of texts, by the column's position
    numbers: Sequence[int]
    faults: Mapping[int, UserError]


class CsvFile:
    def __init__(self, file: DataFile, reading: Reading, first: FirstColumns) -> None:
        self._file, self._reading = file, reading
        declared = reading.inputs.values()
        has_bars = any(e.ragged and e.separator in (None, USUAL_SEPARATOR) for e in declared)
        inputs = {name: _as_written(each) for name, each in reading.inputs.items()}
        table = self._table = TableText(file.lines, str(file.path), reading.options, has_bars)
        layout = self._layout = find_layout(table, inputs, keeps_cells=bool(reading.keep))
        partitions = {k: v for k, v in file.partitions.items() if not layout.header.has(k)}
        self._partitions = dict(enumerate(partitions.values(), layout.width))
        header = self._header = layout.header.followed_by(list(partitions))
        self._kept = {each: header.position_to_keep(each) for each in reading.keep}
        self._positions = {
            name: self._positions_of(name, each, header, first) for name, each in inputs.items()
        }
        texts = [name for name, each in inputs.items() if each.dtype == "string"]
        self._texts = self._own_columns(texts)
        self._numeric = self._own_columns([name for name in inputs if name not in texts])
        self._numbers = NumberParser(
            cache(self._examples_of_marks),
            layout.dialect.delimiter,
            reading.options,
            is_one_column=layout.width == 1,
            has_header=layout.header_row is not None,
        )

    def pieces(self) -> Iterator[Piece]:
        inputs, names, place = self._reading.inputs, self._header.names, self._table.place
        files = [name for name, each in inputs.items() if each.dtype == "bytes"]
        for name in files:
            check_is_one_column(name, len(self._positions[name]), place)
        read = [name for name in inputs if self._reading.converts or name in files]
        kept = (at for at in self._kept.values() if at < self._layout.width)
        for rows in self._cut(self._reading.limits, sorted({*self._own_columns(read), *kept})):
            count, place_of = len(rows.numbers), partial(self._place, rows.numbers)
            texts = {at: constant(each.text or "", count) for at, each in self._partitions.items()}
            typed = {at: constant(each.value, count) for at, each in self._partitions.items()}
            texts, typed = texts | dict(rows.cells), typed | dict(rows.cells)
            selections = [
                Selection(
                    name,
                    inputs[name],
                    [texts[at] for at in positions],
                    [f"column '{names[at]:.60}'" for at in positions],
                )
                for name, positions in self._positions.items()
                if name in read and name not in files
            ]
            advise = partial(self._advise, rows.numbers)
            yield Piece(
                count,
                place_of,
                Conversion(selections, place, place_of, self._numbers, advise).convert,
                {name: typed[at] for name, at in self._kept.items()},
                {name: listed(texts[self._positions[name][0]]) for name in files},
                self._file.path.parent,
                rows.faults,
            )

    def _positions_of(
        self, name: str, declared: InputSpec, header: Header, first: FirstColumns
    ) -> list[int]:
        layout = self._layout

        def own() -> list[int]:
            if not layout.takes_all:
                return header.positions(name, declared)
            # All but those with no name: pandas writes its index so, at the left.
            positions = [at for at, column in enumerate(layout.header.names) if column]
            if declared.shape and math.prod(declared.shape[1:]) == len(positions):
                return positions
            return [at for at in positions if at not in self._kept.values()]  # it takes no id

        is_by_place = layout.takes_all or header.is_range(declared)
        positions = first.match(name, header, own) if is_by_place and layout.header_row else own()
        if positions and is_by_place:
            for position in range(min(positions), max(positions)):
                if not header.names[position]:
                    _check_is_empty(self._table, layout, position)
        return positions

    def _own_columns(self, inputs: Sequence[str]) -> set[int]:
        return {at for name in inputs for at in self._positions[name] if at < self._layout.width}

    def _cut(self, limits: Limits, positions: list[int]) -> Iterator[_Rows]:
        """pyarrow parses as far as the file is plain, and Python the rest."""
        layout, done = self._layout, 0
        first = 1 + (layout.after.number if layout.after else self._table.first_line)
        blocks = plain_blocks(self._file, self._table, layout, positions)
        waiting: list[Any] = []
        while True:
            try:
                waiting.append(next(blocks))
                is_whole = None
            except StopIteration as end:
                is_whole = end.value
            for batch in _regrouped(waiting, _least(limits), is_last=is_whole is not None):
                numbers = range(first + done, first + done + len(batch))
                yield _Rows({at: batch[str(at)] for at in positions}, numbers, {})
                done += len(batch)
            if is_whole is not None:
                break
        for rows in () if is_whole else self._cut_in_python(limits, positions, done):
            yield rows
            done += len(rows.numbers)
        if not done:
            raise InputError(
                f"{self._table.place}: there are no rows below the header; "
                "add the data, or pass --no-header if the only row is data"
            )

    def _cut_in_python(self, limits: Limits, positions: list[int], done: int) -> Iterator[_Rows]:
        data_rows = DataRows(self._table, self._layout, self._texts, self._numeric)
        remaining, most, width = islice(data_rows, done, None), _least(limits), self._layout.width
        while True:
            cells, numbers, faults, size = [], list[int](), dict[int, UserError](), 0
            for row in remaining:
                if len(row.cells) != width and (fault := data_rows.fault_in_width(row)):
                    if limits == WHOLE:
                        raise fault
                    faults[len(numbers)], row.cells = fault, [""] * width
                cells.append(row.cells)
                numbers.append(row.number)
                size += sum(map(len, row.lines))
                if len(numbers) >= most.rows or size >= most.bytes:
                    break
            if not numbers:
                return
            columns = {at: pa.array([each[at] for each in cells], pa.string()) for at in positions}
            yield _Rows(columns, numbers, faults)

    def _place(self, numbers: Sequence[int], row: int) -> str:
        return f"{self._table.place}, row {numbers[row]}"

    def _advise(self, numbers: Sequence[int], row: int, bad: BadCell) -> str:
        layout = self._layout
        is_first = [each.number for each in layout.first_rows[:1]] == [numbers[row]]
        may_be_name = isinstance(bad, NotANumber) and is_first and not layout.header_row
        return ", or pass --header if that row names the columns" if may_be_name else ""

    def _examples_of_marks(self) -> list[str]:
        found: dict[tuple[str | None, bool], str] = {}
        for rows in self._cut(_SEARCH_LIMITS, sorted(self._numeric)):
            for cells in map(rows.cells.__getitem__, self._numeric):
                if b"," in (text := bytes_in(cells)) or b"." in text:
                    examples_of_marks(listed(cells.unique()), found)
        return list(found.values())


def _least(limits: Limits) -> Limits:
    return Limits(*map(min, limits, _MOST))


def _regrouped(waiting: list[Any], limits: Limits, is_last: bool) -> Iterator[Any]:
    """Takes full pieces out of the `waiting` batches, and at the end the rest."""
    rows, size = sum(map(len, waiting)), sum(each.nbytes for each in waiting)
    takes_all = is_last or size >= limits.bytes
    if rows and (takes_all or rows >= limits.rows):
        whole = pa.concat_batches(waiting)
        stop = rows if is_last or rows < limits.rows else rows - rows % limits.rows
        waiting[:] = [whole[stop:]]
        for start in range(0, stop, limits.rows):
            yield whole[start : min(start + limits.rows, stop)]


def _as_written(declared: InputSpec) -> InputSpec:
    """Paths, labels and a row's items are all texts in a table."""
    if declared.ragged:
        return InputSpec(dtype="string", columns=declared.columns)
    is_text = declared.is_written_as_text
    return declared.model_copy(update={"dtype": "string"}) if is_text else declared


def _check_is_empty(table: TableText, layout: Layout, position: int) -> None:
    for row in layout.first_rows:
        if "".join(row.cells[position : position + 1]).strip():
            raise table.error(
                row,
                f"column {position + 1} holds a value but has no name, so it would be left out; "
                "name it, or list the input's `columns`",
            )
