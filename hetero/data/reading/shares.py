"""Divides data into runs of rows that can each be read alone: files, or row groups of Parquet."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from hetero.data.reading.files import DataFile
from hetero.data.reading.parquet import row_group_sizes
from hetero.data.reading.pieces import stamp_of


class Share(NamedTuple):
    tables: dict[int, range | None]  # by a table's number: its row groups, or None for all
    row_files: range = range(0)


def shares_of_row_files(files: int, most: int) -> list[Share]:
    count = min(files, most)
    bounds = (files * number // count for number in range(count + 1))
    return [Share({}, range(start, stop)) for start, stop in pairwise(bounds)]


def shares_of_tables(tables: Sequence[DataFile], most: int) -> list[Share]:
    """Of about the same bytes, in the data's order. The same data always gives the same ones."""
    sizes = [size_of(table) for table in tables]
    target = sum(sizes) / most
    shares: dict[int, Share] = {}
    before = 0.0
    for number, (table, size) in enumerate(zip(tables, sizes, strict=True)):
        for groups, own_size in _units(table, size) if size > target else [(None, size)]:
            taken = shares.setdefault(int((before + own_size / 2) / target), Share({})).tables
            earlier = taken.get(number)
            taken[number] = range(earlier.start, groups.stop) if earlier and groups else groups
            before += own_size
    return list(shares.values())


def size_of(table: DataFile) -> int:
    return max(stamp_of(table.path)[0], 1)


def _units(table: DataFile, size: int) -> Iterator[tuple[range | None, float]]:
    rows = row_group_sizes(table) if table.path.suffix.lower() == ".parquet" else []
    if not (total := sum(rows)):
        yield None, size
        return
    for group, count in enumerate(rows):
        yield range(group, group + 1), size * count / total
