"""A job's rows as a file: JSON Lines, CSV or Parquet, written a chunk at a time."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from hetero.data.jsonable import dump_json, to_jsonable
from hetero.errors import ConversionError, import_extra, summarize

_FORMULA_STARTS = tuple("=+-@\t\r\n\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}")
_FORMULA_STARTS += tuple("\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH COMMERCIAL AT}")


class Chunk(NamedTuple):
    """Columns by name, all of one length. A kept one is a list or an Arrow array."""

    kept: Mapping[str, Any]
    outputs: Mapping[str, list[Any]]


Chunks = Callable[[], Iterable[Chunk]]
"""Gives them from the first, each time that it is called. There is at least one."""


def is_row_format(path: Path) -> bool:
    return path.suffix.lower() in _WRITERS


def write_rows(path: Path, file: BinaryIO, chunks: Chunks) -> None:
    """In the format that `path` names."""
    _WRITERS[path.suffix.lower()](file, chunks)


class KeptCheck:
    """Refuses before the work the kept columns that the file could not hold."""

    def __init__(self, path: Path) -> None:
        self._arrow = _import_arrow() if path.suffix.lower() == ".parquet" else None
        self._schema: Any = None

    def add(self, kept: Mapping[str, Any]) -> None:
        if self._arrow is not None:
            self._schema = _widened(self._schema, _table_of(kept).schema)


def _write_json_lines(file: BinaryIO, chunks: Chunks) -> None:
    for kept, outputs in chunks():
        keys = [dump_json(name) + b":" for name in (*kept, *outputs)]
        columns = [map(_json_of_kept, _listed(column)) for column in kept.values()]
        columns += [map(dump_json, column) for column in outputs.values()]
        for row in zip(*columns, strict=True):
            file.write(b"{%b}\n" % b",".join(map(bytes.__add__, keys, row)))


def _json_of_kept(cell: Any) -> bytes:
    """The standard library's, which keeps an integer of any size. A date becomes ISO 8601."""
    text = json.dumps(to_jsonable(_plain(cell)), ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def _plain(cell: Any) -> Any:
    return msgspec.to_builtins(cell, enc_hook=str)


def _write_csv(file: BinaryIO, chunks: Chunks) -> None:
    """Every text is quoted, so that no spreadsheet cuts it at a delimiter of its own."""
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    try:
        for number, (kept, outputs) in enumerate(chunks()):
            if number == 0:
                csv.writer(text).writerow([*kept, *outputs])
            cells = [map(_kept_cell, _listed(column)) for column in kept.values()]
            cells += [map(_output_cell, column) for column in outputs.values()]
            writer.writerows(zip(*cells, strict=True))
    finally:
        text.detach()


def _kept_cell(cell: Any) -> Any:
    plain = cell if isinstance(cell, str) else _plain(cell)
    return _json_of_kept(cell).decode() if isinstance(plain, dict | list | tuple) else plain


def _output_cell(cell: Any) -> Any:
    """A spreadsheet shows a text that starts with an apostrophe as it is."""
    if isinstance(cell, dict | list | np.ndarray):
        return dump_json(cell).decode()
    if isinstance(cell, str | bytes):
        text = to_jsonable(cell)
        return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text
    return cell.item() if isinstance(cell, np.generic) else cell


def _write_parquet(file: BinaryIO, chunks: Chunks) -> None:
    """A file has one schema. If a later chunk needs a wider one, the file is begun again."""
    parquet, schema = import_extra("pyarrow.parquet", "parquet", "Parquet"), None
    while True:
        writer = None
        try:
            for kept, outputs in chunks():
                table = _table_of({**kept, **outputs})
                schema = _widened(schema, table.schema)
                writer = writer or parquet.ParquetWriter(file, schema)
                if writer.schema != schema:
                    break
                writer.write_table(table.cast(schema))
            else:
                return
        finally:
            if writer is not None:
                writer.close()
        file.seek(0)
        file.truncate()


def _import_arrow() -> Any:
    return import_extra("pyarrow", "parquet", "Parquet")


def _table_of(columns: Mapping[str, Any]) -> Any:
    arrow, arrays = _import_arrow(), {}
    for name, column in columns.items():
        try:
            arrays[name] = _array_of(arrow, column) if isinstance(column, list) else column
        except (arrow.ArrowException, OverflowError, UnicodeError) as error:
            raise _unfit(f"column '{name}'", error) from None
    return arrow.table(arrays)


def _array_of(arrow: Any, cells: Sequence[Any]) -> Any:
    """Arrays become nested lists that keep their type, and their rows' shapes may differ."""
    first = cells[0] if cells else None
    if isinstance(first, dict) and all(type(e) is dict and e.keys() == first.keys() for e in cells):
        parts = [_array_of(arrow, [cell[key] for cell in cells]) for key in first]
        return arrow.StructArray.from_arrays(parts, names=list(first))
    if not isinstance(first, np.ndarray):
        return arrow.array(cells)
    array = arrow.array(np.concatenate([cell.ravel() for cell in cells]))
    shapes = np.array([cell.shape for cell in cells])
    for axis in reversed(range(first.ndim)):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(1))
        array = arrow.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), array)
    return array


def _widened(schema: Any, other: Any) -> Any:
    arrow = _import_arrow()
    try:
        return arrow.unify_schemas([schema or other, other], promote_options="permissive")
    except arrow.ArrowException as error:
        raise _unfit("a column", error) from None


def _unfit(what: str, error: Exception) -> ConversionError:
    return ConversionError(
        f"{what} has values that one Parquet type cannot hold ({summarize(error):.200}); "
        "write a .jsonl file"
    )


def _listed(column: Any) -> list[Any]:
    return column if isinstance(column, list) else column.to_pylist()


_WRITERS = {
    **dict.fromkeys([".jsonl", ".ndjson"], _write_json_lines),
    ".csv": _write_csv,
    ".parquet": _write_parquet,
}
