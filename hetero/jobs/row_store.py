"""The rows that a job has finished, in a SQLite file. Whatever was committed survives a crash."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hetero.data.batches import Batch
from hetero.data.reading.arrow_columns import Cells
from hetero.data.results.columns import column_of, joined, packed, unpacked
from hetero.errors import CheckpointError, ConversionError, StorageError

FORMAT_VERSION = 2
_COMMIT_SECONDS = 0.5
_NUMBER = "int64"
# Rows that are not consecutive are read back a few at a time, so they are stored so too.
_BYTES_IF_SCATTERED, _BYTES_IF_CONSECUTIVE = 64 << 10, 4 << 20
_BATCHES = """
CREATE TABLE batches (
    first INTEGER PRIMARY KEY,
    last INTEGER NOT NULL,
    numbers BLOB NOT NULL,
    outputs BLOB NOT NULL
)
"""
_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);
{_BATCHES};
CREATE TABLE errors (number INTEGER PRIMARY KEY, message BLOB NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Stored(NamedTuple):
    numbers: np.ndarray
    outputs: Any  # a record batch


def bytes_of_batch(batch: Any) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return memoryview(sink.getvalue())


def batch_from(data: bytes) -> Any:
    return pa.ipc.open_stream(data).read_next_batch()


class RowStore:
    """A batch has its rows' numbers, and their outputs as an Arrow stream of one record batch."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._last_commit = time.monotonic()
        (widest,) = database.execute("SELECT max(last - first) FROM batches").fetchone()
        self._widest = widest or 0

    @property
    def facts(self) -> dict[str, str]:
        """What the rows were computed from."""
        return dict(self._database.execute("SELECT key, value FROM facts"))

    def note(self, facts: Mapping[str, str]) -> None:
        self._database.executemany("REPLACE INTO facts VALUES (?, ?)", facts.items())
        self.commit()

    def clear(self, with_rows: bool) -> None:
        for table in ("errors", "batches", "facts") if with_rows else ("errors",):
            self._database.execute(f"DELETE FROM {table}")
        self.commit()

    def count(self) -> int:
        return int(self._total("numbers")) // np.dtype(_NUMBER).itemsize

    def size(self) -> float:
        """The bytes of all outputs."""
        return self._total("outputs")

    def done_among(self, rows: range) -> np.ndarray:
        """For each of them, whether it is stored."""
        is_done = np.zeros(len(rows), bool)
        for _, places, _ in self._overlapping(rows, "NULL"):
            is_done[places] = True
        return is_done

    def add(self, numbers: np.ndarray, outputs: Batch) -> Stored:
        try:
            columns = {name: column_of(each) for name, each in outputs.items()}
        except (TypeError, NotImplementedError, OverflowError, UnicodeError) as error:
            raise ConversionError(
                f"an output cannot be written ({error}); return tensors, texts and plain data",
                "outputs",
            ) from None
        self._insert(numbers, batch := pa.record_batch(columns))
        if time.monotonic() > self._last_commit + _COMMIT_SECONDS:
            self.commit()
        return Stored(numbers, batch)

    def add_stored(self, stored: Stored) -> None:
        """Rows that are here already stay as they are."""
        numbers = stored.numbers
        rows = range(int(numbers.min()), int(numbers.max()) + 1)
        if (is_new := ~self.done_among(rows)[numbers - rows.start]).any():
            self._insert(numbers[is_new], stored.outputs.filter(is_new))

    def stored_among(self, rows: range) -> Iterator[Stored]:
        """They are numbered by their places in `rows`."""
        for is_wanted, places, data in self._overlapping(rows, "outputs"):
            batch = batch_from(data)
            yield Stored(places, batch if is_wanted.all() else batch.filter(is_wanted))

    def add_error(self, number: int, message: str) -> None:
        encoded = message.encode(errors="backslashreplace")
        self._database.execute("INSERT INTO errors VALUES (?, ?)", (number, encoded))

    def commit(self) -> None:
        self._database.commit()
        self._last_commit = time.monotonic()

    def read(self, rows: range) -> tuple[np.ndarray, dict[str, Cells]]:
        """The places in `rows` of those that are stored, in order, and their outputs if any are."""
        places, parts = [np.empty(0, _NUMBER)], []
        for own_places, batch in self.stored_among(rows):
            places.append(own_places)
            parts.append(batch)
        order = (found := np.concatenate(places)).argsort(kind="stable")
        names = parts[0].schema.names if parts else ()
        return found[order], {name: joined([e[name] for e in parts], order) for name in names}

    def errors(self) -> Iterator[tuple[int, str]]:
        for number, message in self._database.execute("SELECT * FROM errors ORDER BY number"):
            yield number, message.decode()

    def upgrade_from_version_1(self) -> None:
        """That had a table `rows`, with each row's number and its outputs as MessagePack."""
        found = self._database.execute("SELECT number, outputs FROM rows ORDER BY number")
        while rows := found.fetchmany(64):
            outputs = [unpacked(data) for _, data in rows]
            columns = {name: packed([each[name] for each in outputs]) for name in outputs[0]}
            self._insert(np.array([number for number, _ in rows]), pa.record_batch(columns))
        self._database.execute("DROP TABLE rows")
        self._database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self.commit()

    def _insert(self, numbers: np.ndarray, batch: Any) -> None:
        is_consecutive = np.ptp(numbers) < len(numbers)
        most_bytes = _BYTES_IF_CONSECUTIVE if is_consecutive else _BYTES_IF_SCATTERED
        step = max(1, len(batch) * most_bytes // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            own = numbers[start : start + step].astype(_NUMBER)
            first, last = int(own.min()), int(own.max())
            self._widest = max(self._widest, last - first)
            row = first, last, own.tobytes(), bytes_of_batch(batch[start : start + step])
            self._database.execute("INSERT INTO batches VALUES (?, ?, ?, ?)", row)

    def _overlapping(self, rows: range, what: str) -> Iterator[tuple[np.ndarray, np.ndarray, Any]]:
        """For each batch with some of these: which of its rows they are, and their places."""
        query = f"SELECT numbers, {what} FROM batches WHERE first >= ? AND first < ? AND last >= ?"
        bounds = rows.start - self._widest, rows.stop, rows.start
        for numbers, found in self._database.execute(query, bounds):
            places = np.frombuffer(numbers, _NUMBER) - rows.start
            if (is_wanted := (places >= 0) & (places < len(rows))).any():
                yield is_wanted, places[is_wanted], found

    def _total(self, column: str) -> float:
        return self._database.execute(f"SELECT total(length({column})) FROM batches").fetchone()[0]


@contextlib.contextmanager
def open_row_store(path: Path) -> Iterator[RowStore]:
    """What has been added is committed at the end, after an error too."""
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                database.executescript(_SCHEMA)
            elif version == 1:
                database.execute("BEGIN")
                database.execute(_BATCHES)
                RowStore(database).upgrade_from_version_1()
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
