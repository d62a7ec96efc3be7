"""The numbers in a CSV file's cells, as spreadsheets of any locale write them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetero.data.tables.options import TableOptions, delimiter_flag
from hetero.spec import InputSpec

_NULLS = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N", "?"}
_CELLS_ASKED = 256  # whether their mark can only be a decimal one
_FLAGS = {"true": "1", "false": "0"}
_SPACED_THOUSANDS = re.compile(r"[-+]?\d{1,3}([^\S\t\r\n]\d{3}|['\u2019]\d{3})+([.,]\d*)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_TWO_POINTS = re.compile(r"\.\d+\.")
# By decimal mark: a number whose thousands are grouped with the other mark.
GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


class BadCell(Exception):
    def __init__(self, index: int, fault: str) -> None:
        self.index = index
        self.fault = fault


class NotANumber(BadCell):
    """The cell is empty or holds text, as a header's would."""


class NumberParser:
    """Reads cells. Whether `1,234` is over a thousand is told by the file's other cells."""

    def __init__(
        self,
        examples: Callable[[], Sequence[str]],
        delimiter: str,
        options: TableOptions,
        is_one_column: bool,
        has_header: bool,
    ) -> None:
        """`examples` gives the file's `examples_of_marks`, and is called only at need."""
        self._examples = examples
        self._delimiter = delimiter
        self._options = options
        self._is_one_column = is_one_column
        self._has_header = has_header

    def read_column(self, cells: Any, declared: InputSpec) -> Any:
        """An Arrow array of texts as one of numbers. None if some cell needs a closer look."""
        text = bytes_in(cells)
        marks = [mark for mark in ".," if mark.encode() in text]
        if len(marks) > 1 or b"x" in text or b"X" in text:  # Arrow would read hexadecimal
            return None
        if marks and not self._is_decimal_mark(marks[0], cells[:_CELLS_ASKED].to_pylist()):
            return None
        if declared.missing is not None:
            cells = _with_nulls(cells, text)
        if "," in marks:
            cells = pc.replace_substring(cells, ",", ".")
        if marks and _is_whole(declared):  # as pandas writes whole numbers among which are nulls
            cells = pc.replace_substring_regex(cells, r"\.0$", "")
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64() if _is_whole(declared) else pa.float64())
        return None

    def read_cells(self, cells: list[str], declared: InputSpec) -> list[Any]:
        if declared.missing is None:
            return self._read(cells, _is_whole(declared))
        are_gaps = [cell.strip() in _NULLS for cell in cells]
        filled = ["0" if is_gap else cell for cell, is_gap in zip(cells, are_gaps, strict=True)]
        numbers = zip(self._read(filled, _is_whole(declared)), are_gaps, strict=True)
        return [declared.missing if is_gap else number for number, is_gap in numbers]

    def _read(self, cells: Sequence[str], whole: bool) -> list[int] | list[float]:
        """`whole` keeps integers exact, as ids beyond 2^53 need."""
        if self._are_plain(cells):
            with suppress(ValueError):
                if whole:
                    return list(map(int, cells))
                return [float(cell.replace(",", ".")) for cell in cells]
        if self._options.delimiter is None:
            self._check_spaces(cells)
        return [self._read_one(index, cell, whole) for index, cell in enumerate(cells)]

    def _are_plain(self, cells: Sequence[str]) -> bool:
        """Whether no cell needs a closer look, as there is one mark at most and it is decimal."""
        joined = "".join(cells)
        marks = [mark for mark in ".," if mark in joined]
        if "_" in joined or len(marks) > 1:
            return False
        return not marks or self._is_decimal_mark(marks[0], cells)

    def _is_decimal_mark(self, mark: str, cells: Sequence[str]) -> bool:
        """Of these cells, in which it is the only mark."""
        if self._options.decimal:
            return mark == self._options.decimal
        if any(mark in cell and not _EITHER_WAY.fullmatch(cell.strip()) for cell in cells):
            return True
        return bool(self._usual_mark(mark)) and not self._has_commas

    def _check_spaces(self, cells: Sequence[str]) -> None:
        """A plain space stands between numbers as often as between thousands."""
        spaced = [index for index, cell in enumerate(cells) if " " in cell.strip()]
        for index in spaced:
            cell = cells[index].strip()
            if not all(map(is_number, cell.split())):
                return
            if self._is_one_column and not is_number(cell):
                raise BadCell(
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
            raise BadCell(
                spaced[0], f"{cells[spaced[0]]!r:.60} may be one number or several; {fix}"
            )

    def _read_one(self, index: int, cell: str, whole: bool) -> float:
        text = _tidy(cell)
        if not text:
            fix = "fill it in, or remove the row, or give the input a `missing` value"
            raise NotANumber(index, f"the cell is empty; {fix}")
        mark = self._options.decimal or _decimal_mark(text)
        if not self._options.decimal and _EITHER_WAY.fullmatch(text):
            mark = self._decimal_mark_of_file or self._usual_mark(text)
            if mark is None:
                decimal, other = (",", ".") if "," in text else (".", ",")
                raise BadCell(
                    index,
                    f"{cell!r} may mean {text.replace(decimal, '')} or {text.replace(',', '.')}; "
                    f"pass --decimal '{other}' for the first, or --decimal '{decimal}' for the "
                    "second",
                )
        number = _parse(text, mark or ".")
        if number is None:
            raise NotANumber(index, f"{cell!r:.60} is not a number; correct it, or remove the row")
        is_whole = whole and number.is_finite() and number.adjusted() < 20 and number % 1 == 0
        return int(number) if is_whole else float(number)

    @cached_property
    def _has_commas(self) -> bool:
        return "," in "".join(self._examples())

    def _usual_mark(self, text: str) -> str | None:
        """Only where semicolons divide the cells is a point ever likely to group thousands."""
        return "." if "." in text and self._delimiter != ";" else None

    @cached_property
    def _decimal_mark_of_file(self) -> str | None:
        texts = map(_tidy, self._examples())
        marks = {_decimal_mark(text) for text in texts if not _EITHER_WAY.fullmatch(text)} - {None}
        return marks.pop() if len(marks) == 1 else None


def examples_of_marks(cells: Sequence[str], found: dict[tuple[str | None, bool], str]) -> None:
    """Add to `found` a cell of each kind that tells a `NumberParser` something about its file.

    With these, a part of a file is read as the whole would be.
    """
    joined = "".join(cells)
    if "," in joined or (
        "." in joined and ((".", False) not in found or _TWO_POINTS.search("|".join(cells)))
    ):
        for cell in set(cells):
            text = _tidy(cell)
            mark = None if _EITHER_WAY.fullmatch(text) else _decimal_mark(text)
            found.setdefault((mark, "," in cell), cell)


def bytes_in(cells: Any) -> bytes:
    """Of an Arrow array of texts, with nothing between its cells."""
    _, offsets, data = cells.buffers()
    ends = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return data.slice(ends[0], ends[-1] - ends[0]).to_pybytes() if len(cells) else b""


def _with_nulls(cells: Any, text: bytes) -> Any:
    is_only_numbers = not any(each in text for each in (b"N", b"n", b"?"))
    gaps = pc.equal(cells, "") if is_only_numbers else pc.is_in(cells, pa.array(_NULLS))
    return pc.if_else(gaps, pa.scalar(None, pa.string()), cells) if gaps.true_count else cells


def _is_whole(declared: InputSpec) -> bool:
    return "float" not in declared.dtype and "complex" not in declared.dtype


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
