"""Whether a row looks like names or like data. The caller refuses one that is like both."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise

from hetero.data.reading.delimited.numbers import is_number
from hetero.data.reading.delimited.rows import Row, has_width

_ROWS_COMPARED = 20
_MISSING = re.compile(r"n[./]?a\.?|<na>|null|none|nil|nat|missing|\\n|#[a-z/0]+[!?]|#n/a|[-–?.]*")
_MISTYPED_NUMBER = re.compile(r"(\W{0,3}|[ol][.,])\d.*")
_WHOLE = re.compile(r"[0-9]{1,9}")
_YEARS = range(1900, 2101)


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.strip().lower()))


def is_comment(row: Row) -> bool:
    """Whether it starts with `#`, as the header that numpy.savetxt writes does."""
    return row.cells[0].startswith("#") and not is_missing(row.cells[0])


def number_columns(rows: Sequence[Row], width: int) -> set[int]:
    """The columns that hold mostly numbers, in the first of these rows."""
    table = [row.cells[:width] for row in rows[:_ROWS_COMPARED] if len(row.cells) >= width]
    columns = (
        [cell for cell in each if is_number(cell) or not is_missing(cell)]
        for each in zip(*table, strict=True)
    )
    return {at for at, cells in enumerate(columns) if 2 * sum(map(is_number, cells)) > len(cells)}


def is_like_data(row: Row, width: int, numeric: Collection[int]) -> bool:
    """Whether the row could belong to a table that has numbers in the columns `numeric`."""
    if not has_width(row.cells, width):
        return False
    if not numeric:
        return row.width > 1 or width == 1
    cells = [row.cells[at] for at in numeric if row.cells[at].strip()]
    return 2 * sum(is_number(cell) or is_missing(cell) for cell in cells) > len(cells)


def names_a_number_column(cells: Sequence[str], numeric: Collection[int]) -> bool:
    """Whether the row has text in a column of numbers, and so cannot be data."""
    return any(not is_number(cells[at]) and not is_missing(cells[at]) for at in numeric)


def is_like_malformed_numbers(row: Row) -> bool:
    """Such as `NA,NA` or `1O.5`, but not names such as `400nm,410nm`."""
    cells = [cell.strip().lower() for cell in row.cells[: row.width]]
    if is_comment(row) or not all(is_missing(c) or _MISTYPED_NUMBER.fullmatch(c) for c in cells):
        return False
    return len(cells) == 1 or any(cell and (is_missing(cell) or "." in cell) for cell in cells)


def counts_from_zero(cells: Sequence[str]) -> bool:
    return all(cell.strip() == str(at) for at, cell in enumerate(cells))


def are_years(cells: Sequence[str]) -> bool:
    return all(_WHOLE.fullmatch(cell.strip()) and int(cell) in _YEARS for cell in cells)


def are_all_fractions(rows: Sequence[Row]) -> bool:
    return all("." in cell or "," in cell for row in rows for cell in row.cells[: row.width])


def is_like_numbered_names(row: Row, below: Sequence[Row]) -> bool:
    """Whether numbers may be a header: pandas' `0,1,2`, years, or steps above measurements."""
    cells = row.cells[: row.width]
    if not below or not all(_WHOLE.fullmatch(cell.strip()) for cell in cells):
        return False
    if counts_from_zero(cells):
        return True
    steps = [int(later) - int(earlier) for earlier, later in pairwise(cells)]
    if not (all(step > 0 for step in steps) or all(step < 0 for step in steps)):
        return False
    if are_years(cells):
        return 2 * sum(are_years(each.cells[: each.width]) for each in below) <= len(below)
    return len(cells) > 1 and max(len(cells), len(below)) > 2 and are_all_fractions(below)


def is_pandas_header_with_index(row: Row, below: Sequence[Row]) -> bool:
    """Like `,0,1,2`. As `,0` may be data with a gap, a short one needs 0, 1, 2… below it too."""
    first, *rest = row.cells[: row.width]
    if first.strip() or not counts_from_zero(rest):
        return False
    return len(rest) > 2 or counts_from_zero([each.cells[0] for each in below[:_ROWS_COMPARED]])
