"""The numbers in a CSV file's cells, as spreadsheets of any locale write them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetero.data.input_errors import ElementError
from hetero.data.reading.arrow_columns import Cells, listed
from hetero.data.reading.options import TableOptions, delimiter_flag
from hetero.spec import InputSpec

_NULLS = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N", "?"}
_CELLS_ASKED = 64  # at first, whether their mark can only be a decimal one
_ALIKE_DIGITS = bytes.maketrans(b"23456789", b"1" * 8)
_FLAGS = {"true": "1", "false": "0"}
_SPACED_THOUSANDS = re.compile(r"[-+]?\d{1,3}([^\S\t\r\n]\d{3}|['\u2019]\d{3})+([.,]\d*)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# By decimal mark: a number whose thousands are grouped with the other mark.
GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


class NumberParser:
    """Whether `1,234` is over a thousand is told by the file's other cells."""

    def __init__(
        self,
        marks_of_file: Callable[[], set[str]],
        delimiter: str,
        options: TableOptions,
        is_one_column: bool,
        has_header: bool,
    ) -> None:
        """`marks_of_file` reads the whole file for its decimal marks, so it is a last resort."""
        self._marks_of_file = marks_of_file
        self._delimiter = delimiter
        self._options = options
        self._is_one_column = is_one_column
        self._has_header = has_header

    def parse(self, declared: InputSpec, columns: list[Any]) -> list[Cells]:
        """An input's columns of texts as columns of numbers. A gap that it may have is a null."""
        is_whole = "float" not in declared.dtype and "complex" not in declared.dtype
        if declared.missing is not None:
            columns = list(map(_with_nulls, columns))
        arrays = [self._cast(column, is_whole) for column in columns]
        if all(array is not None for array in arrays):
            return arrays
        cells = list(chain.from_iterable(zip(*map(listed, columns), strict=True)))
        if self._options.delimiter is None:
            self._check_spaces([cell or "" for cell in cells])
        numbers: dict[str | None, float | None] = {None: None}
        for index, cell in enumerate(cells):
            if cell not in numbers:
                numbers[cell] = self._parse_cell(index, cell, is_whole)
        width = len(columns)
        return [[numbers[cell] for cell in cells[column::width]] for column in range(width)]

    def _cast(self, cells: Any, is_whole: bool) -> Any:
        """By pyarrow. None if some cell needs a closer look."""
        text = _bytes_in(cells)
        marks = [mark for mark in ".," if mark.encode() in text]
        if len(marks) > 1 or b"x" in text or b"X" in text:  # Arrow would read hexadecimal
            return None
        if marks and not self._is_decimal_mark(marks[0], cells):
            return None
        if b" " in text:
            cells = pc.utf8_trim_whitespace(cells)
        if "," in marks:
            cells = pc.replace_substring(cells, ",", ".")
        if marks and is_whole:  # as pandas writes whole numbers among which are nulls
            cells = pc.replace_substring_regex(cells, r"\.0$", "")
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64() if is_whole else pa.float64())
        return None

    def _is_decimal_mark(self, mark: str, cells: Any) -> bool:
        """Of these cells, in which it is the only mark."""
        if self._options.decimal:
            return mark == self._options.decimal
        shown = (decimal_marks_in(some) for some in (cells[:_CELLS_ASKED], cells))
        return {mark} in shown or self._mark_where_unclear(mark) == mark

    def _mark_where_unclear(self, text: str) -> str | None:
        """Only where semicolons divide the cells is a point ever likely to group thousands."""
        if len(marks := self._marks_of_file()) == 1:
            return next(iter(marks))
        return "." if "." in text and self._delimiter != ";" else None

    def _check_spaces(self, cells: Sequence[str]) -> None:
        """A plain space stands between numbers as often as between thousands."""
        spaced = [index for index, cell in enumerate(cells) if " " in cell.strip()]
        for index in spaced:
            cell = cells[index].strip()
            if not all(map(is_number, cell.split())):
                return
            if self._is_one_column and not is_number(cell):
                raise _bad_cell(
                    index,
                    f"{cell!r:.60} is several numbers; pass --delimiter space to read them as "
                    "columns",
                )
        if not spaced or not is_number(cells[spaced[0]]):
            return
        if self._is_one_column:
            are_thousands = self._has_header and len(spaced) < len(cells)
            fix = "pass --delimiter none for one, or --delimiter space for several"
        else:
            has_fractions = any(_decimal_mark(cells[index]) for index in spaced)
            are_thousands = self._delimiter == ";" or has_fractions or len(spaced) < len(cells)
            fix = f"pass {delimiter_flag(self._delimiter)} for one, or give each its own column"
        if not are_thousands:
            raise _bad_cell(
                spaced[0], f"{cells[spaced[0]]!r:.60} may be one number or several; {fix}"
            )

    def _parse_cell(self, index: int, cell: str, is_whole: bool) -> float:
        """`is_whole` keeps an integer exact, as ids beyond 2^53 need."""
        text = _tidy(cell)
        mark = self._options.decimal or _decimal_mark(text)
        if not self._options.decimal and _EITHER_WAY.fullmatch(text):
            mark = self._mark_where_unclear(text)
            if mark is None:
                decimal, other = (",", ".") if "," in text else (".", ",")
                raise _bad_cell(
                    index,
                    f"{cell!r} may mean {text.replace(decimal, '')} or {text.replace(',', '.')}; "
                    f"pass --decimal '{other}' for the first, or --decimal '{decimal}' for the "
                    "second",
                )
        number = _parse(text, mark or ".")
        if number is None:
            raise _bad_cell(index, self._why_no_number(cell))
        is_whole = is_whole and number.is_finite() and number.adjusted() < 20 and number % 1 == 0
        return int(number) if is_whole else float(number)

    def _why_no_number(self, cell: str) -> str:
        advice = "" if self._has_header else ", or pass --header if the first row names the columns"
        if cell.strip():
            return f"{cell!r:.60} is not a number; correct it, or remove the row{advice}"
        fix = "fill it in, or remove the row, or give the input a `missing` value"
        return f"the cell is empty; {fix}{advice}"


def decimal_marks_in(cells: Any) -> set[str]:
    """Those that this Arrow array of texts leaves no doubt about."""
    if b"." not in (written := _bytes_in(cells)) and b"," not in written:
        return set()
    # With all digits but 0 alike, a million numbers have only a few forms.
    forms = {cell.encode().translate(_ALIKE_DIGITS) for cell in listed(cells.unique().drop_null())}
    texts = map(_tidy, filter(is_number, map(bytes.decode, forms)))
    marks = (_decimal_mark(text) for text in texts if not _EITHER_WAY.fullmatch(text))
    return set(filter(None, marks))


def _bad_cell(index: int, fault: str) -> ElementError:
    return ElementError(fault, "inputs", (index,), fault)


def _bytes_in(cells: Any) -> bytes:
    """Of an Arrow array of texts, with nothing between its cells."""
    _, offsets, data = cells.buffers()
    ends = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return data.slice(ends[0], ends[-1] - ends[0]).to_pybytes() if len(cells) else b""


def _with_nulls(cells: Any) -> Any:
    text = _bytes_in(cells)
    if any(byte in text for byte in b"Nn? \t") or not text.isascii():
        gaps = pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(_NULLS))
    else:
        gaps = pc.equal(cells, "")
    return pc.if_else(gaps, pa.scalar(None, pa.string()), cells) if gaps.true_count else cells


def is_number(cell: str) -> bool:
    text = _tidy(cell)
    return _parse(text, _decimal_mark(text) or ".") is not None


def _tidy(cell: str) -> str:
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if _SPACED_THOUSANDS.fullmatch(text):
        return re.sub(r"[\s'\u2019]", "", text)
    return _FLAGS.get(text.lower(), text)


def _decimal_mark(text: str) -> str | None:
    """The mark that this number alone points to, if it has any."""
    if "." not in text and "," not in text:
        return None
    last = "." if text.rfind(".") > text.rfind(",") else ","
    return last if text.count(last) == 1 else ".,".replace(last, "")


def _parse(text: str, mark: str) -> Decimal | None:
    other = ".,".replace(mark, "")
    if "_" in text or (other in text and not GROUPED[mark].fullmatch(text)):
        return None
    try:
        number = Decimal(text.replace(other, "").replace(mark, "."))
    except InvalidOperation:
        return None
    return None if number.is_snan() else number
