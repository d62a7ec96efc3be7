"""A table's text, cut into rows of cells."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from hetero.data.input_errors import NoRows
from hetero.data.reading.options import NO_DELIMITER, TableOptions
from hetero.errors import InputError, UnreadableError

# In order of preference: a file with one column then keeps the commas of its numbers and texts.
_DELIMITERS = "\t;|,"
_ROWS_SEARCHED = 100
_LONGEST_CELL = 2**31 - 1
_EXCELS_DELIMITER_LINE = re.compile(r"sep=([\t;|,])[;|,\t]*\s*")
_CELL_WITH_DOUBLED_QUOTES = re.compile(r'(?:^|\t)"[^"\t]*(?:""[^"\t]*)+"(?=[\t\r\n]|$)')


class _BadQuotes(UnreadableError):
    pass


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quotes: bool
    skips_spaces: bool


@dataclass(slots=True)
class Row:
    """`number` counts from 1, as a spreadsheet does. `lines` are the file's, `start` to `stop`."""

    number: int
    cells: list[str]
    start: int
    stop: int
    lines: list[str]
    follows_bare_cr: bool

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
    def __init__(
        self,
        lines: Callable[[], Iterator[str]],
        place: str,
        options: TableOptions,
        has_bars_in_cells: bool = False,
    ) -> None:
        """`lines` reads the file from its start, with the ends of its lines as they are."""
        self._delimiters = _DELIMITERS.replace("|", "") if has_bars_in_cells else _DELIMITERS
        self.place = place
        self.suffix = Path(place.lower().removesuffix(".gz")).suffix
        self.options = options
        self._lines = lines
        self.first_line = options.skip_lines
        self.given_delimiter = options.delimiter_character
        self._first_lines = list(islice(lines(), _ROWS_SEARCHED))
        if said := _EXCELS_DELIMITER_LINE.fullmatch("".join(self._first_lines[:1])):
            self.first_line = max(self.first_line, 1)
            self.given_delimiter = self.given_delimiter or said[1]

    @cached_property
    def has_quotes(self) -> bool:
        return any('"' in line for line in self._lines())

    def rows(self, dialect: Dialect, after: Row | None = None) -> Iterator[Row]:
        number, first = (after.number, after.stop) if after else (self.first_line,) * 2
        lines, taken = self._lines(), list[str]()
        before = "".join(deque(islice(lines, first), maxlen=1))

        def taking() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line

        csv.field_size_limit(_LONGEST_CELL)
        reader = csv.reader(
            taking(),
            delimiter=dialect.delimiter,
            quoting=csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE,
            skipinitialspace=dialect.skips_spaces,
            strict=True,
        )
        start = first
        try:
            for cells in reader:
                number, stop = number + 1, first + reader.line_num
                yield Row(number, cells, start, stop, taken.copy(), before.endswith("\r"))
                start, before = stop, taken[-1]
                taken.clear()
        except csv.Error:
            raise _BadQuotes(
                f"{self.place}, row {number + 1}: not valid CSV, as a quote opens a cell but none "
                "ends it; correct the quotes, or pass --no-quotes if they are plain text"
            ) from None

    def samples(self) -> list[Sample]:
        """One for each delimiter that the file may have. None of them is empty."""
        dialects = [self._dialect(each) for each in self.given_delimiter or self._delimiters]
        samples = [each for each in map(self.sample, dialects) if each.rows]
        if not samples:
            for _ in self.rows(dialects[-1]):  # Raises if quotes are the cause.
                pass
            raise NoRows(f"{self.place}: no row can be read; check that it is a table of data")
        return samples

    def sample(self, dialect: Dialect) -> Sample:
        rows: list[Row] = []
        with suppress(_BadQuotes):  # Quotes that suit the true delimiter may not suit this.
            for row in islice((row for row in self.rows(dialect) if row.width), _ROWS_SEARCHED):
                rows.append(row)
        return Sample(dialect, rows)

    def text_of(self, row: Row) -> str:
        return "".join(row.lines).rstrip("\r\n")

    def quotes_are_customary(self, delimiter: str) -> bool:
        """They are in CSV. Many programs write tabs, or a text a line, and quote nothing."""
        if delimiter not in ("\t", NO_DELIMITER):
            return True
        return self.suffix == ".csv" and not any(delimiter in line for line in self._first_lines)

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
        except _BadQuotes:
            doubling = (line for line in self._lines() if '""' in line)
            return not any(map(_CELL_WITH_DOUBLED_QUOTES.search, doubling))
        return False


def filled_width(cells: list[str]) -> int:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return end


def has_width(cells: list[str], width: int) -> bool:
    return len(cells) == width or filled_width(cells) <= width < len(cells)
