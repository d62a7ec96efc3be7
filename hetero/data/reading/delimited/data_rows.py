"""A table's rows of data: none that may be data is left out."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

from hetero.data.reading.delimited import heuristics
from hetero.data.reading.delimited.blocks import BYTE_ORDER_MARK
from hetero.data.reading.delimited.layout import Layout
from hetero.data.reading.delimited.quoting import with_quotes_checked
from hetero.data.reading.delimited.rows import Row, TableText, has_width
from hetero.errors import InputError


class DataRows:
    """Iterates over the rows below the header, without spacing and repeated headers.

    `texts` and `numbers` are the positions of the columns that the inputs read as such.
    """

    def __init__(
        self, table: TableText, layout: Layout, texts: Collection[int], numbers: Collection[int]
    ) -> None:
        self._table = table
        self._layout = layout
        self._width = layout.width
        self._texts = texts
        self._numbers = numbers

    def __iter__(self) -> Iterator[Row]:
        layout, width = self._layout, self._width
        header = layout.header_row
        first_name = _stripped(header.cells[0]) if header else ""
        gap: list[Row] = []
        has_begun = header is not None
        rows = self._table.rows(layout.dialect, layout.after)
        for row in with_quotes_checked(rows, self._table, layout, self._texts):
            cells = row.cells
            # In a file of one column, `""` and spaces are a value rather than a blank row.
            if not ((cells and cells[0].strip()) or row.width or len(cells) == width == 1):
                if not self._ends_the_line_before(row):
                    gap.append(row)
                continue
            if gap:
                yield from self._data_in(gap, is_inside=has_begun, is_last=False)
                gap = []
            has_begun = True
            if header and first_name in cells[0] and self._is_header_again(row, header):
                continue
            yield row
        yield from self._data_in(gap, is_inside=False, is_last=True)

    def _ends_the_line_before(self, row: Row) -> bool:
        """Python's csv module, in a file opened as text on Windows, ends lines with CR CR LF."""
        return row.follows_bare_cr and row.lines[0] == "\r\n"

    def _data_in(self, gap: list[Row], is_inside: bool, is_last: bool) -> list[Row]:
        """Those of a run of blank rows that are data with empty cells, rather than spacing."""
        options = self._table.options
        keeps = options.keep_blank_rows
        rows = [
            replace(row, cells=row.cells or [""])
            for row in gap
            if len(row.cells) >= self._width or (self._width == 1 and (keeps or not is_last))
        ]
        if keeps is None and options.header is False:
            keeps = True
        if keeps is not None:
            return rows if keeps else []
        # No program writes an empty line as a row of several cells, so a gap with one is spacing.
        if len(rows) == len(gap) > 0 and (is_inside or not self._numeric):
            raise self._table.error(
                rows[0],
                "this blank row may be spacing, or data whose cells are empty; "
                "pass --skip-blank-rows to leave it out, or --keep-blank-rows to read it",
            )
        return []

    def _is_header_again(self, row: Row, header: Row) -> bool:
        """The header comes again where files were joined."""
        if _stripped(row.cells[0]) != _stripped(header.cells[0]) or row.width != header.width:
            return False
        if any(
            cell.strip() != name.strip()
            for cell, name in zip(row.cells[1:], header.cells[1:], strict=False)
        ):
            return False
        keeps = self._table.options.keep_repeated_header
        if keeps is not None:
            return not keeps
        if heuristics.names_a_number_column(header.cells, self._numeric):
            return True
        if self._width == 1 and self._texts:
            return False  # One word is a text like any other.
        raise self._table.error(
            row,
            "this row may be the header again, or data that equals it; "
            "pass --skip-repeated-header to leave it out, or --keep-repeated-header to read it",
        )

    @cached_property
    def _numeric(self) -> set[int]:
        seen = heuristics.number_columns(self._layout.first_rows, self._width)
        return (seen - set(self._texts)) | set(self._numbers)

    def fault_in_width(self, row: Row) -> InputError | None:
        header = self._layout.header_row
        # A line of one text has no delimiter at its end to ignore, unless its header has one.
        is_exact = self._width == 1 and self._texts and not (header and header.cells[1:])
        if len(row.cells) == self._width or (has_width(row.cells, self._width) and not is_exact):
            return None
        delimiter, count = self._layout.dialect.delimiter, len(row.cells)
        if count < self._width:
            column = f"'{self._layout.header.names[count]:.60}'"
            fault = f"the row ends after {count} of {self._width} cells; complete it, or remove it"
        else:
            column = str(self._width + 1)
            fault = (
                f"the row has {row.width if row.width > self._width else count} cells but there "
                f"are {self._width} columns; put quotes round any cell that holds {delimiter!r}"
            )
        if self._layout.dialect.quotes and '"' in self._table.text_of(row):
            fault += ", or pass --no-quotes if quotes are plain text"
        elif self._width == 1 or (count == 1 and self._layout.header_row is None):
            fault += ", or pass --delimiter none if each line is one value"
        elif self._layout.header_row is None:
            fault += ", or pass --skip-lines if the file starts with a title"
        return InputError(f"{self._table.place}, row {row.number}, column {column}: {fault}")


def _stripped(cell: str) -> str:
    return cell.lstrip(BYTE_ORDER_MARK).strip()
