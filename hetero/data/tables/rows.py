"""A table's text, cut into rows of cells."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from hetero.data.tables.options import NO_DELIMITER, TableOptions
from hetero.errors import InputError, UnreadableError

# In order of preference: a file with one column then keeps the commas of its numbers and texts.
_DELIMITERS = "\t;|,"
_ROWS_SEARCHED = 100
_LONGEST_CELL = 2**31 - 1
_EXCELS_DELIMITER_LINE = re.compile(r"sep=([\t;|,])[;|,\t]*\s*")
_CELL_WITH_DOUBLED_QUOTES = re.compile(r'(?:^|\t)"[^"\t]*(?:""[^"\t]*)+"(?=[\t\r\n]|$)')


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quotes: bool
    skips_spaces: bool


@dataclass(slots=True)
class Row:
    """`number` counts from 1, as a spreadsheet does. The row's text is `lines[start:stop]`."""

    number: int
    cells: list[str]
    start: int
    stop: int

    @property
    def width(self) -> int:
        """Without the empty cells that spreadsheets leave at a row's end."""
        return filled_width(self.cells)


@dataclass(frozen=True)
class Sample:
    """The first rows that are not blank, as one dialect reads them."""

    dialect: Dialect
    rows: list[Row]


class TableText:
    def __init__(self, text: str, place: str, options: TableOptions) -> None:
        self.place = place
        self.suffix = Path(place).suffix.lower()
        self.options = options
        self.lines = io.StringIO(text, newline="").readlines()
        self.has_quotes = '"' in text
        self.first_line = options.skip_lines
        self.given_delimiter = options.delimiter_character
        if self.lines and (said := _EXCELS_DELIMITER_LINE.fullmatch(self.lines[0])):
            self.first_line = max(self.first_line, 1)
            self.given_delimiter = self.given_delimiter or said[1]

    def rows(self, dialect: Dialect, after: Row | None = None) -> Iterator[Row]:
        number, first = (after.number, after.stop) if after else (self.first_line,) * 2
        csv.field_size_limit(_LONGEST_CELL)
        reader = csv.reader(
            islice(self.lines, first, None),
            delimiter=dialect.delimiter,
            quoting=csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE,
            skipinitialspace=dialect.skips_spaces,
            strict=True,
        )
        start = first
        try:
            for cells in reader:
                number, stop = number + 1, first + reader.line_num
                yield Row(number, cells, start, stop)
                start = stop
        except csv.Error:
            raise UnreadableError(
                f"{self.place}, row {number + 1}: not valid CSV, as a quote opens a cell but none "
                "ends it; correct the quotes, or pass --no-quotes if they are plain text"
            ) from None

    def samples(self) -> list[Sample]:
        """One for each delimiter that the file may have. None of them is empty."""
        dialects = [self._dialect(each) for each in self.given_delimiter or _DELIMITERS]
        samples = [each for each in map(self.sample, dialects) if each.rows]
        if not samples:
            for _ in self.rows(dialects[-1]):  # Raises if quotes are the cause.
                pass
            raise InputError(f"{self.place}: no row can be read; check that it is a table of data")
        return samples

    def sample(self, dialect: Dialect) -> Sample:
        rows: list[Row] = []
        with suppress(UnreadableError):  # Quotes that suit the true delimiter may not suit this.
            for row in islice((row for row in self.rows(dialect) if row.width), _ROWS_SEARCHED):
                rows.append(row)
        return Sample(dialect, rows)

    def text_of(self, row: Row) -> str:
        return "".join(self.lines[row.start : row.stop]).rstrip("\r\n")

    def quotes_are_customary(self, delimiter: str) -> bool:
        """They are in CSV. Many programs write tabs, or a text a line, and quote nothing."""
        if delimiter not in ("\t", NO_DELIMITER):
            return True
        first_lines = self.lines[:_ROWS_SEARCHED]
        return self.suffix == ".csv" and not any(delimiter in line for line in first_lines)

    def error(self, row: Row, fault: str) -> InputError:
        return InputError(f"{self.place}, row {row.number}: {fault}")

    def _dialect(self, delimiter: str) -> Dialect:
        quotes = self.options.quotes
        if quotes is None:
            quotes = self.quotes_are_customary(delimiter) or not self._quotes_are_text(delimiter)
        if self.options.delimiter is None:
            return Dialect(delimiter, quotes, skips_spaces=delimiter != "\t")
        return Dialect(delimiter, quotes, self.options.spaces_follow_delimiter)

    def _quotes_are_text(self, delimiter: str) -> bool:
        """Whether no program that quotes can have written this, nor the start of it."""
        try:
            for _ in self.rows(Dialect(delimiter, True, False)) if self.has_quotes else ():
                pass
        except UnreadableError:
            doubling = (line for line in self.lines if '""' in line)
            return not any(map(_CELL_WITH_DOUBLED_QUOTES.search, doubling))
        return False


def filled_width(cells: list[str]) -> int:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return end


def has_width(cells: list[str], width: int) -> bool:
    return len(cells) == width or filled_width(cells) <= width < len(cells)
