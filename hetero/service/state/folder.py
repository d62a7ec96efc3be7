"""The state folder: which pipelines a server has, across restarts and crashes."""

import json
import logging
import shutil
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from hetero.errors import StorageError, explaining_os_errors
from hetero.service.state.database import Database
from hetero.service.state.history import StoredHistory
from hetero.service.state.store import Given, Record, Store
from hetero.service.state.version_2 import given_in_version_2, whole_digest
from hetero.spec import PipelineSpec, load_spec
from hetero.storage.folder_lock import locked_folder

logger = logging.getLogger(__name__)


class StateFolder(Store):
    """A pipeline's row is written before it starts, and becomes current once it has.

    So whatever is not current, and any snapshot that no row names, is a leftover to be swept.
    """

    def __init__(self, path: Path) -> None:
        self._path = path = path.absolute()
        self._snapshots = path / "snapshots"
        self.scratch = scratch = path / "scratch"
        with ExitStack() as stack:
            with suppress(OSError):  # locked_folder explains a folder that cannot be made
                path.mkdir(mode=0o700, parents=True)
            stack.enter_context(locked_folder(path, "server"))
            # These are swept, so they must not be taken for ours without their database.
            is_new = not (self._snapshots.exists() or scratch.exists())
            database = Database(path / "state.sqlite3", may_create=is_new)
            self._database = stack.enter_context(closing(database))
            with explaining_os_errors(f"write in {path}"):
                self._sweep(scratch)
            self._opened = stack.pop_all()

    def records(self) -> list[Record]:
        query = "SELECT spec, id FROM pipelines WHERE is_current ORDER BY rowid"
        return [
            Record(load_spec(json.loads(spec)), id, is_stored=True)
            for spec, id in self._database.execute(query)
        ]

    def begin(self, record: Record) -> StoredHistory:
        self._database.execute(
            "INSERT OR IGNORE INTO pipelines (id, name, spec, model) VALUES (?, ?, ?, '')",
            *(record.id, record.spec.name, record.spec.model_dump_json()),
        )
        return self.history(record)

    def commit(self, record: Record) -> None:
        name, given = record.spec.name, record.given
        with self._database.transaction() as database:
            before = database.execute(
                "SELECT given, command_line FROM pipelines WHERE name = ? AND is_current", [name]
            ).fetchone()
            said = (
                (json.dumps([given.spec.model_dump_json(), given.start]), None) if given else before
            )
            database.execute("UPDATE pipelines SET is_current = 0 WHERE name = ?", [name])
            database.execute(
                "UPDATE pipelines SET is_current = 1, spec = ?, given = ?, command_line = ? "
                "WHERE id = ?",
                (record.spec.model_dump_json(), *(said or (None, None)), record.id),
            )

    def history(self, record: Record) -> StoredHistory:
        return StoredHistory(self._database, self._snapshots, record.id)

    def has_learned(self, record: Record) -> bool:
        return self.history(record).has_learned()

    def last_given(self, record: Record, now: PipelineSpec) -> Given:
        given, model, command_line = self._given(record)
        return given or given_in_version_2(record.spec, model, command_line, now)

    def operators_spec(self, record: Record) -> PipelineSpec | None:
        given, model, command_line = self._given(record)
        if given is None:
            return record.spec if whole_digest(model, record.spec) == command_line else None
        return given.spec

    def delete(self, name: str) -> None:
        self._database.execute("UPDATE pipelines SET is_current = 0 WHERE name = ?", name)

    def purge(self, name: str) -> None:
        leftovers = "FROM pipelines WHERE name = ? AND NOT is_current"
        try:
            for (snapshot,) in self._database.execute(f"SELECT snapshot {leftovers}", name):
                if snapshot is not None:
                    shutil.rmtree(self._snapshots / snapshot, ignore_errors=True)
            self._database.execute(f"DELETE {leftovers}", name)
        except StorageError as error:
            logger.warning("the old files of '%s' stay until the next start: %s", name, error)

    def close(self) -> None:
        self._opened.close()

    def _given(self, record: Record) -> tuple[Given | None, str, str | None]:
        """With the two digests that stand for it in a folder of version 1 or 2."""
        ((given, model, command_line),) = self._database.execute(
            "SELECT given, model, command_line FROM pipelines WHERE id = ?", record.id
        )
        if given is not None:
            spec, start = json.loads(given)
            given = Given(load_spec(json.loads(spec)), start)
        return given, model, command_line

    def _sweep(self, scratch: Path) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        for folder in (scratch, self._snapshots):
            folder.mkdir(exist_ok=True)
            with suppress(PermissionError):  # it may be another user's
                folder.chmod(0o700)
        in_use = self._database.execute("SELECT snapshot FROM pipelines WHERE is_current")
        for folder in self._snapshots.iterdir():
            if (folder.name,) not in in_use:
                shutil.rmtree(folder, ignore_errors=True)
        self._database.execute("DELETE FROM pipelines WHERE NOT is_current")
