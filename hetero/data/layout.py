"""Finds a CSV file's delimiter and header row, from the columns that the spec expects."""

import csv
import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from hetero.data.cells import is_number
from hetero.data.columns import Header
from hetero.spec import InputSpec

# In order of preference: a file with one column then keeps the commas of its numbers and texts.
_DELIMITERS = "\t;|,"
_ROWS_SEARCHED = 100


@dataclass(frozen=True)
class Layout:
    """`header_row` counts from 1. A file with no header has the row before its data there."""

    delimiter: str
    header_row: int
    header: Header


def read_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def trimmed(row: list[str]) -> list[str]:
    """The row without the empty cells that spreadsheets leave at its end."""
    end = len(row)
    while end and not row[end - 1].strip():
        end -= 1
    return row[:end]


def find_named_layout(text: str, inputs: Mapping[str, InputSpec], place: str) -> Layout | None:
    """The row that holds most of the expected names, whatever title stands above it."""
    best, best_score = None, (0, 0)
    for delimiter in _DELIMITERS:
        for number, row in _first_rows(text, delimiter):
            header = Header(row, f"{place}, row {number}")
            expected = [column for item in inputs.items() for column in header.named_by(*item)]
            score = sum(map(header.has, expected)), len(row)
            if score[0] and score > best_score:
                best, best_score = Layout(delimiter, number, header), score
    return best


def find_unnamed_layout(text: str, place: str) -> Layout | None:
    """Where no name is expected: the data starts at the first row with a number in it."""
    candidates = []
    for delimiter in _DELIMITERS:
        rows = _first_rows(text, delimiter)
        if rows:
            # The last row is data, whatever the first ones are.
            last = rows[-1][1]
            score = (
                all(map(is_number, last)) and len(last) > 1,
                sum(map(is_number, last)),
                len(last),
            )
            candidates.append((score, delimiter, rows))
    if not candidates:
        return None
    _, delimiter, rows = max(candidates, key=lambda candidate: candidate[0])
    start = next((index for index, (_, row) in enumerate(rows) if any(map(is_number, row))), 1)
    number, names = rows[start - 1] if start else (0, [])
    width = len(rows[min(start, len(rows) - 1)][1])
    # One name above pairs of numbers may as well head one column with decimal commas.
    is_title = len(names) == 1 and width > 2
    if not names or is_title:
        names = [str(position + 1) for position in range(max(width, len(rows[-1][1])))]
    return Layout(delimiter, number, Header(names, place))


def _first_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    numbered = enumerate(map(trimmed, read_rows(text, delimiter)), start=1)
    rows: list[tuple[int, list[str]]] = []
    with suppress(csv.Error):  # Quotes that suit the true delimiter may not suit this one.
        for item in islice((item for item in numbered if item[1]), _ROWS_SEARCHED):
            rows.append(item)
    return rows
