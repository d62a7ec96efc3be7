"""Notices where a table's quotes may be plain text, so that removing them would change the data."""

from collections.abc import Collection, Iterable, Iterator

from hetero.data.reading.delimited.heuristics import is_missing, number_columns
from hetero.data.reading.delimited.layout import Layout
from hetero.data.reading.delimited.numbers import is_number
from hetero.data.reading.delimited.rows import Row, TableText, has_width
from hetero.errors import InputError


def with_quotes_checked(
    rows: Iterator[Row], table: TableText, layout: Layout, text_columns: Collection[int]
) -> Iterator[Row]:
    """Yield the rows. At their end, raise if the quotes could as well be plain text."""
    if table.options.quotes is not None or not (layout.dialect.quotes and table.has_quotes):
        return rows
    return _QuotingEvidence(table, layout, text_columns).watch(rows)


class _QuotingEvidence:
    """Collects signs of whether the program that wrote the file quotes its cells."""

    def __init__(self, table: TableText, layout: Layout, text_columns: Collection[int]) -> None:
        self._table = table
        self._width = layout.width
        self._delimiter = layout.dialect.delimiter
        self._text_columns = text_columns
        self._numeric = number_columns(layout.first_rows, layout.width) - set(text_columns)
        header = layout.header_row
        self._quotes_header = header is not None and table.text_of(header).startswith('"')
        self._needs_quotes = False  # Without them, some row does not fit the table.
        self._has_doubled_quote = False
        self._has_bare_quote = False
        self._has_bare_comma = False
        self._has_bare_text = False
        self._joined: Row | None = None
        self._quoted_for_comma: Row | None = None
        self._quoted_for_nothing: Row | None = None

    def watch(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if row.stop - row.start > 1:
                self._note_lines(row)
            elif not self._needs_quotes:
                self._note_cells(row)
            yield row
        self._check()

    def _check(self) -> None:
        quoted = self._quoted_for_nothing or self._quoted_for_comma
        quotes_every_text = (quoted or self._quotes_header) and not self._has_bare_text
        doubles_quotes = self._has_doubled_quote and not self._has_bare_quote
        if self._needs_quotes or doubles_quotes or quotes_every_text:
            return
        # Excel quotes a comma even between tabs, as any CSV writer does in a single column.
        quotes_commas = not (self._has_bare_comma or self._has_bare_quote)
        is_customary = self._table.quotes_are_customary(self._delimiter)
        if self._joined and not (is_customary and self._quoted_for_comma and quotes_commas):
            raise self._ambiguous_line_break(self._joined)
        ambiguous = self._quoted_for_nothing if quotes_commas else quoted
        if ambiguous and not is_customary:
            raise self._table.error(
                ambiguous,
                "the quotes round a cell may be part of its text; "
                "pass --no-quotes to keep them, or --quotes to remove them",
            )

    def _note_lines(self, row: Row) -> None:
        lines = [line.rstrip("\r\n") for line in row.lines]
        first, *between, last = [self._is_whole_row(line) for line in lines if line]
        if first and last and self._numeric and any(between):
            raise self._ambiguous_line_break(row)
        if first and last and all(between):
            self._joined = self._joined or row
            self._has_doubled_quote |= any('"' in cell and "\n" in cell for cell in row.cells)
        else:
            self._needs_quotes = True

    def _is_whole_row(self, line: str) -> bool:
        cells = line.split(self._delimiter)
        return has_width(cells, self._width) and all(
            is_number(cells[at]) or is_missing(cells[at]) for at in self._numeric
        )

    def _note_cells(self, row: Row) -> None:
        if len(row.cells) < self._width:
            return
        written = row.lines[0].rstrip("\r\n").split(self._delimiter)
        if len(written) != len(row.cells):
            self._needs_quotes = True
            return
        for at in self._text_columns:
            cell = row.cells[at]
            if not cell:
                continue
            if written[at].lstrip(" ") == cell.lstrip(" "):
                self._has_bare_text = True
                self._has_bare_comma |= "," in cell
                self._has_bare_quote |= '"' in cell
            elif '"' in cell:
                self._has_doubled_quote = True
            elif "," in cell:
                self._quoted_for_comma = self._quoted_for_comma or row
            else:
                self._quoted_for_nothing = self._quoted_for_nothing or row

    def _ambiguous_line_break(self, row: Row) -> InputError:
        return self._table.error(
            row,
            f"quotes make one row of lines {row.start + 1} to {row.stop}, which also read as rows "
            "of their own; pass --no-quotes if quotes are plain text, or --quotes if they enclose "
            "cells",
        )
