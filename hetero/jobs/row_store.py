"""The rows that a job has finished, in a SQLite file. Whatever was committed survives a crash."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from torch import Tensor

from hetero.adapters import ragged
from hetero.data.batches import Batch, is_list_of_rows
from hetero.data.jsonable import to_array
from hetero.errors import CheckpointError, ConversionError, StorageError

FORMAT_VERSION = 1
_COMMIT_SECONDS = 0.5
_ARRAY = 1  # the code of its MessagePack extension
_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE rows (number INTEGER PRIMARY KEY, outputs BLOB NOT NULL);
CREATE TABLE errors (number INTEGER PRIMARY KEY, message BLOB NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class RowStore:
    """A row's outputs are nested dicts and lists, with NumPy arrays in the place of tensors."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._last_commit = time.monotonic()

    @property
    def facts(self) -> dict[str, str]:
        """What the rows were computed from."""
        return dict(self._database.execute("SELECT key, value FROM facts"))

    def note(self, facts: Mapping[str, str]) -> None:
        self._database.executemany("REPLACE INTO facts VALUES (?, ?)", facts.items())
        self.commit()

    def clear(self, with_rows: bool) -> None:
        for table in ("errors", "rows", "facts") if with_rows else ("errors",):
            self._database.execute(f"DELETE FROM {table}")
        self.commit()

    def count(self) -> int:
        return self._database.execute("SELECT count(*) FROM rows").fetchone()[0]

    def done_among(self, numbers: range) -> set[int]:
        query = "SELECT number FROM rows WHERE number >= ? AND number < ?"
        return {
            number for (number,) in self._database.execute(query, (numbers.start, numbers.stop))
        }

    def add(self, numbers: Sequence[int], outputs: Batch) -> None:
        try:
            rows = list(map(_encoder.encode, _rows_of(outputs)))
        except (TypeError, NotImplementedError, OverflowError) as error:
            raise ConversionError(
                f"an output cannot be written ({error}); return tensors, texts and plain data",
                "outputs",
            ) from None
        self._database.executemany(
            "INSERT INTO rows VALUES (?, ?)", zip(numbers, rows, strict=True)
        )
        if time.monotonic() > self._last_commit + _COMMIT_SECONDS:
            self.commit()

    def add_error(self, number: int, message: str) -> None:
        encoded = message.encode(errors="backslashreplace")
        self._database.execute("INSERT INTO errors VALUES (?, ?)", (number, encoded))

    def commit(self) -> None:
        self._database.commit()
        self._last_commit = time.monotonic()

    def rows(self, numbers: range) -> Iterator[tuple[int, dict[str, Any], int]]:
        """In order, each with its number and its size in bytes."""
        query = "SELECT number, outputs FROM rows WHERE number >= ? AND number < ? ORDER BY number"
        for number, data in self._database.execute(query, (numbers.start, numbers.stop)):
            yield number, _decoder.decode(data), len(data)

    def errors(self) -> Iterator[tuple[int, str]]:
        for number, message in self._database.execute("SELECT * FROM errors ORDER BY number"):
            yield number, message.decode()


@contextlib.contextmanager
def open_row_store(path: Path) -> Iterator[RowStore]:
    """What has been added is committed at the end, after an error too."""
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                database.executescript(_SCHEMA)
            elif version != FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has format version {version}, and this hetero reads "
                    f"{FORMAT_VERSION}; upgrade hetero, or delete its folder to start again"
                )
            try:
                yield RowStore(database)
            finally:
                with contextlib.suppress(sqlite3.OperationalError):  # they are computed again
                    database.commit()
    except sqlite3.OperationalError as error:
        raise StorageError(
            f"cannot write {path} ({error}); free some space, and run the same command to go on"
        ) from None
    except sqlite3.DatabaseError as error:
        raise CheckpointError(
            f"{path} is damaged ({error}); delete its folder to start again"
        ) from None


def _rows_of(value: Any) -> Sequence[Any]:
    if isinstance(value, Tensor):
        return list(map(to_array, ragged.rows_of(value)) if value.is_nested else to_array(value))
    if is_list_of_rows(value):
        return value
    if isinstance(value, dict):
        keys, columns = list(map(str, value)), map(_rows_of, value.values())
        return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]
    # By position, as references name a tuple's parts. A list's items would need one type.
    return _rows_of(dict(enumerate(value)))


def _encode_array(value: Any) -> msgspec.msgpack.Ext:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
        raise TypeError(f"it holds a {type(value).__name__}")
    parts = value.dtype.str, value.shape, value.tobytes()
    return msgspec.msgpack.Ext(_ARRAY, msgspec.msgpack.encode(parts))


def _decode_array(_: int, data: memoryview) -> Any:
    dtype, shape, content = msgspec.msgpack.decode(data)
    return np.frombuffer(content, dtype).reshape(shape)[()]


_encoder = msgspec.msgpack.Encoder(enc_hook=_encode_array)
_decoder = msgspec.msgpack.Decoder(ext_hook=_decode_array)
