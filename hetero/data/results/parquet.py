"""A job's rows as Parquet: one file, or a folder of parts whose names sort in the rows' order."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hetero.data.reading.arrow_columns import Cells
from hetero.data.results.columns import with_plain_lists
from hetero.errors import ConversionError, summarize

PART = "part-{:06}.parquet"

_ROW_GROUP_BYTES = 8 << 20
_PART_BYTES = 256 << 20
_UNFIT = (pa.ArrowException, OverflowError, UnicodeError)


class Chunk(NamedTuple):
    """Columns by name, all of one length."""

    kept: Mapping[str, Cells]
    outputs: Mapping[str, Cells]


Chunks = Callable[[], Iterable[Chunk]]
"""Gives them from the first, each time that it is called. There is at least one."""


class KeptCheck:
    """Refuses before the work the kept columns that Parquet could not hold."""

    def __init__(self) -> None:
        self.schema: Any = None

    def add(self, kept: Mapping[str, Cells]) -> None:
        table = _table_of(kept)
        self.schema = widened(self.schema, table.schema)
        _cast(table, self.schema)

    def include(self, other: "KeptCheck") -> None:
        if other.schema is not None:
            self.schema = widened(self.schema, other.schema)

    def finish(self) -> None:
        """An object that is empty in some rows may have keys in others."""
        for field in self.schema or ():
            _check_writable(field)


def write_parquet(file: BinaryIO, chunks: Chunks) -> None:
    def write(groups: Iterator[Any]) -> None:
        file.seek(0)
        file.truncate()
        _write_some(file, next(groups), groups, float("inf"))

    _until_the_schema_holds(write, chunks)


def write_parts(folder: Path, chunks: Chunks, schema: Any = None) -> None:
    """Their schema is at least as wide as the given one."""

    def write(groups: Iterator[Any]) -> None:
        for path in folder.iterdir():
            path.unlink()
        for number, first in zip(count(), groups):
            with (folder / PART.format(number)).open("wb") as file:
                _write_some(file, first, groups, _PART_BYTES)
                file.flush()
                os.fsync(file.fileno())

    _until_the_schema_holds(write, chunks, schema or None)


def _write_some(file: BinaryIO, first: Any, later: Iterator[Any], most_bytes: float) -> None:
    for field in first.schema:
        _check_writable(field)
    with pq.ParquetWriter(file, first.schema) as writer:
        for group in chain([first], later):
            writer.write_table(group)
            if (most_bytes := most_bytes - group.nbytes) <= 0:
                return


class _Wider(Exception):
    """Holds the schema that a later chunk needs."""


def _until_the_schema_holds(
    write: Callable[[Iterator[Any]], None], chunks: Chunks, schema: Any = None
) -> None:
    """All rows have one schema. If a later chunk needs a wider one, the output is begun again."""
    while True:
        try:
            return write(_row_groups(chunks(), schema))
        except _Wider as wider:
            (schema,) = wider.args


def _row_groups(chunks: Iterable[Chunk], schema: Any) -> Iterator[Any]:
    waiting: list[Any] = []
    for kept, outputs in chunks:
        plain = {
            name: each if isinstance(each, list) else each.cast(with_plain_lists(each.type))
            for name, each in outputs.items()
        }
        table = _table_of({**kept, **plain})
        if (wider := widened(schema, table.schema)) != (schema or wider):
            raise _Wider(wider)
        waiting.append(_cast(table, schema := wider))
        if sum(each.nbytes for each in waiting) >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(waiting)
            waiting = []
    if waiting:
        yield pa.concat_tables(waiting)


def _table_of(columns: Mapping[str, Cells]) -> Any:
    arrays = {}
    for name, column in columns.items():
        try:
            arrays[name] = _array_of(column) if isinstance(column, list) else column
        except _UNFIT as error:
            raise _unfit(f"column '{name}'", error) from None
    return pa.table(arrays)


def _array_of(cells: Sequence[Any]) -> Any:
    """Arrays become nested lists that keep their type, and their rows' shapes may differ."""
    first = cells[0] if cells else None
    keys = list(first) if isinstance(first, dict) else []
    if keys and all(type(each) is dict and each.keys() == set(keys) for each in cells):
        parts = [_array_of([cell[key] for cell in cells]) for key in keys]
        return pa.StructArray.from_arrays(parts, names=keys)
    if not isinstance(first, np.ndarray):
        if {bool, float} <= {*map(type, cells)}:  # Arrow would make 1.0 of true
            raise pa.ArrowTypeError("numbers beside true or false")
        return pa.array(cells)
    array = pa.array(np.concatenate([cell.ravel() for cell in cells]))
    shapes = np.array([cell.shape for cell in cells])
    for axis in reversed(range(first.ndim)):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(1))
        array = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), array)
    return array


def widened(schema: Any, other: Any) -> Any:
    try:
        return pa.unify_schemas([schema or other, other], promote_options="permissive")
    except pa.ArrowException as error:
        raise _unfit("a column", error) from None


def _cast(table: Any, schema: Any) -> Any:
    columns = []
    for field in schema:
        try:
            columns.append(table[field.name].cast(field.type))
        except pa.ArrowException as error:
            raise _unfit(f"column '{field.name}'", error) from None
    return pa.table(columns, schema=schema)


def _check_writable(field: Any) -> None:
    try:
        pq.ParquetWriter(io.BytesIO(), pa.schema([field])).close()
    except pa.ArrowException as error:
        raise _unfit(f"column '{field.name}'", error) from None


def _unfit(what: str, error: Exception) -> ConversionError:
    return ConversionError(
        f"{what} has values that one Parquet type cannot hold ({summarize(error):.200}); "
        "write a .jsonl file"
    )
