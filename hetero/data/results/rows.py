"""A job's rows as a file of JSON Lines, CSV or Parquet, written a chunk at a time."""

import csv
import io
import json
from collections.abc import Iterable
from typing import Any, BinaryIO

import msgspec
import numpy as np
import orjson
import pyarrow as pa
from pyarrow.types import is_integer

from hetero.data.jsonable import dump_json, to_jsonable
from hetero.data.reading.arrow_columns import Cells, is_text, listed
from hetero.data.results.columns import array_of, cells_of
from hetero.data.results.parquet import Chunks, write_parquet

_FORMULA_STARTS = tuple("=+-@\t\r\n\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}")
_FORMULA_STARTS += tuple("\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH COMMERCIAL AT}")


def is_row_format(suffix: str) -> bool:
    return suffix.lower() in _WRITERS


def write_rows(suffix: str, file: BinaryIO, chunks: Chunks) -> None:
    _WRITERS[suffix.lower()](file, chunks)


def _write_json_lines(file: BinaryIO, chunks: Chunks) -> None:
    for kept, outputs in chunks():
        keys = (dump_json(name).replace(b"%", b"%%") + b":%b" for name in (*kept, *outputs))
        line = b"{%b}\n" % b",".join(keys)
        columns = [*map(_kept_as_json, kept.values()), *map(_as_json, outputs.values())]
        file.write(b"".join(map(line.__mod__, zip(*columns, strict=True))))


def _as_json(column: Cells) -> Iterable[bytes]:
    """Finite numbers are written all at once, as doubles, and the text is then cut into rows."""
    array = array_of(column)
    if array is None or not array.size or not np.isfinite(array).all():
        return map(dump_json, cells_of(column))
    array = np.ascontiguousarray(array, np.float64 if array.dtype.kind == "f" else None)
    opening, closing = b"[" * (array.ndim - 1), b"]" * (array.ndim - 1)
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
    return text.replace(closing + b"," + opening, closing + b"\n" + opening).split(b"\n")


def _kept_as_json(column: Cells) -> Iterable[bytes]:
    return map(orjson.dumps if _is_simple(column) else _json_of_kept, _kept_cells(column))


def _is_simple(column: Cells) -> bool:
    return isinstance(column, pa.Array) and (is_text(column.type) or is_integer(column.type))


def _kept_cells(column: Cells) -> list[Any]:
    """A date becomes ISO 8601, and bytes become base64."""
    try:
        cells = listed(column)
    except (OverflowError, ValueError):  # a time that Python's own types cannot hold
        return listed(column.cast(pa.string()))
    return cells if _is_simple(column) else msgspec.to_builtins(cells, enc_hook=_as_text)


def _as_text(value: Any) -> str:
    """pandas' own times are no `datetime` to msgspec."""
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _json_of_kept(cell: Any) -> bytes:
    """The standard library's, which keeps an integer of any size."""
    text = json.dumps(to_jsonable(cell), ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def _write_csv(file: BinaryIO, chunks: Chunks) -> None:
    """Every text is quoted, so that no spreadsheet cuts it at a delimiter of its own."""
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    try:
        for number, (kept, outputs) in enumerate(chunks()):
            if number == 0:
                csv.writer(text).writerow([*kept, *outputs])
            cells = [*map(_kept_as_csv, kept.values()), *map(_as_csv, outputs.values())]
            writer.writerows(zip(*cells, strict=True))
    finally:
        text.detach()


def _kept_as_csv(column: Cells) -> Iterable[Any]:
    return [
        _json_of_kept(cell).decode() if isinstance(cell, (dict, list, tuple)) else cell
        for cell in _kept_cells(column)
    ]


def _as_csv(column: Cells) -> Iterable[Any]:
    if (array := array_of(column)) is None:
        return map(_output_cell, cells_of(column))
    return array.tolist() if array.ndim == 1 else map(bytes.decode, _as_json(column))


def _output_cell(cell: Any) -> Any:
    """A spreadsheet shows a text that starts with an apostrophe as it is."""
    if isinstance(cell, dict | list | np.ndarray):
        return dump_json(cell).decode()
    if isinstance(cell, str | bytes):
        text = to_jsonable(cell)
        return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text
    return cell.item() if isinstance(cell, np.generic) else cell


_WRITERS = {
    **dict.fromkeys([".jsonl", ".ndjson"], _write_json_lines),
    ".csv": _write_csv,
    ".parquet": write_parquet,
}
