"""The state folder's SQLite file."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hetero.errors import CheckpointError, StorageError

VERSION = 3
APPLICATION_ID = int.from_bytes(b"htro")

_SCHEMA = f"""
BEGIN;
CREATE TABLE pipelines (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    is_current INTEGER NOT NULL DEFAULT 0,
    spec TEXT NOT NULL,
    model TEXT NOT NULL,
    command_line TEXT,
    snapshot TEXT,
    has_learned INTEGER NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX current_names ON pipelines (name) WHERE is_current;
CREATE TABLE journal (
    pipeline TEXT NOT NULL REFERENCES pipelines ON DELETE CASCADE,
    step INTEGER NOT NULL,
    micro_batches INTEGER NOT NULL,
    texts TEXT NOT NULL,
    crc32 INTEGER NOT NULL,
    tensors BLOB NOT NULL,
    PRIMARY KEY (pipeline, step)
);
CREATE TABLE receipts (
    pipeline TEXT NOT NULL REFERENCES pipelines ON DELETE CASCADE,
    key TEXT NOT NULL,
    step INTEGER NOT NULL,
    digest TEXT NOT NULL,
    result TEXT NOT NULL,
    PRIMARY KEY (pipeline, key)
);
CREATE INDEX receipts_by_age ON receipts (pipeline, step);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = 1;
COMMIT;
"""

# Versions 1 and 2 have the same tables.
_UPGRADE = """
BEGIN;
ALTER TABLE journal ADD COLUMN outcome TEXT;
ALTER TABLE pipelines ADD COLUMN given TEXT;
PRAGMA user_version = 3;
COMMIT;
"""

_PRAGMAS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA foreign_keys = ON;
PRAGMA journal_size_limit = 16777216;
"""

_FIXES = {
    sqlite3.SQLITE_FULL: "see that its disk has room",
    sqlite3.SQLITE_IOERR: "check its disk, and any quota or limit on the size of a file",
    sqlite3.SQLITE_CANTOPEN: "see that the server may write it, and may open more files",
    sqlite3.SQLITE_TOOBIG: "send a smaller batch",
    **dict.fromkeys(
        [sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM], "see that the server may write it"
    ),
    **dict.fromkeys(
        [sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL],
        "close the other program that has it open",
    ),
}


class Database:
    """One connection that all threads share. A transaction is on the disk when it ends."""

    def __init__(self, path: Path, *, may_create: bool) -> None:
        self._path = path
        self._lock = threading.Lock()
        if not (may_create or path.exists()):
            raise self._damaged("it is missing")
        with self._explaining_failures():
            self._connection = sqlite3.connect(path, check_same_thread=False)
            try:
                with suppress(OSError):  # it may be another user's. Its log gets the same mode
                    path.chmod(0o600)
                self._prepare(may_create)
            except BaseException:
                self.close()
                raise

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explaining_failures(), self._connection:
            yield self._connection

    def execute(self, statement: str, *values: Any) -> list[Any]:
        with self.transaction() as connection:
            return connection.execute(statement, values).fetchall()

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _prepare(self, may_create: bool) -> None:
        # The server is the only user, and so needs no shared index file, which NFS cannot map.
        self._connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        application, version, tables = self._connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if may_create and not tables:
            self._connection.executescript(_SCHEMA)
        elif application != APPLICATION_ID:
            raise self._damaged("it is empty, or another program's")
        elif not 1 <= version <= VERSION:
            raise CheckpointError(
                f"{self._path} has format version {version}, but this hetero reads 1 to "
                f"{VERSION}; use the hetero that wrote it, or another --state-dir"
            )
        self._connection.executescript(_PRAGMAS)
        if version < VERSION:
            self._connection.executescript(_UPGRADE)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            # The low byte is the primary code. An error of Python's own module has none.
            fix = _FIXES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
            if fix is None:
                raise self._damaged(str(error)) from error
            raise StorageError(
                f"cannot use {self._path} ({error}), so nothing was changed; {fix}"
            ) from error

    def _damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"cannot use {self._path} ({cause}); restore the folder from a copy, "
            "or give --state-dir an empty one"
        )
