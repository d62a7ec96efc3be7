"""The state folder: which pipelines a server has, across restarts and crashes."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hetero.errors import ConflictError, StorageError, UnreadableError, explaining_os_errors
from hetero.service.state.database import Database
from hetero.service.state.history import StoredHistory
from hetero.service.state.store import Record, Store, command_line_digest
from hetero.spec import PipelineSpec, load_spec
from hetero.storage.folder_lock import locked_folder

logger = logging.getLogger(__name__)

_NOT_OF_THE_MODEL: dict[str, Any] = {
    **dict.fromkeys(["fallback", "outputs", "workers", "batching", "weights", "metrics"], True),
    "max_memory": True,
    "modules": {"__all__": {"device", "worker", "shards", "device_map"}},
    "optimizer": {"allow_inexact_micro_batches"},
    "inputs": {"__all__": {"columns", "separator"}},
}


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

    def records(self, specs: Sequence[PipelineSpec]) -> list[Record]:
        rows = self._database.execute(
            "SELECT spec, id, model, command_line FROM pipelines WHERE is_current ORDER BY rowid"
        )
        stored = [
            Record(load_spec(json.loads(spec)), id, model, command_line, is_stored=True)
            for spec, id, model, command_line in rows
        ]
        records = {record.spec.name: record for record in stored}
        for spec in specs:
            records[spec.name] = self._reconcile(spec, records.get(spec.name))
        return list(records.values())

    @contextmanager
    def starting(self, record: Record) -> Iterator[StoredHistory]:
        name, spec = record.spec.name, record.spec.model_dump_json()
        self._database.execute(
            "INSERT OR IGNORE INTO pipelines (id, name, spec, model) VALUES (?, ?, ?, ?)",
            *(record.id, name, spec, record.model or _model_digest(record.spec)),
        )
        try:
            yield StoredHistory(self._database, self._snapshots, record.id)
            with self._database.transaction() as database:
                before = database.execute(
                    "SELECT command_line FROM pipelines WHERE name = ? AND is_current", [name]
                ).fetchone()
                database.execute("UPDATE pipelines SET is_current = 0 WHERE name = ?", [name])
                database.execute(
                    "UPDATE pipelines SET is_current = 1, spec = ?, command_line = ? WHERE id = ?",
                    (spec, record.command_line or (before and before[0]), record.id),
                )
        except Exception:
            self.purge(name)
            raise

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

    def _sweep(self, scratch: Path) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        self._snapshots.mkdir(exist_ok=True)
        in_use = self._database.execute("SELECT snapshot FROM pipelines WHERE is_current")
        for folder in self._snapshots.iterdir():
            if (folder.name,) not in in_use:
                shutil.rmtree(folder, ignore_errors=True)
        self._database.execute("DELETE FROM pipelines WHERE NOT is_current")

    def _reconcile(self, spec: PipelineSpec, stored: Record | None) -> Record:
        """Choose between a spec on the command line and the stored pipeline of its name."""
        model = _model_digest(spec)
        whole = command_line_digest(spec, model)
        given = Record(spec, model=model, command_line=whole)
        if stored is None:
            return given
        if stored.command_line == given.command_line:
            return stored  # nothing new is asked for, so a PUT made since then stands
        if stored.model == given.model:
            return replace(given, id=stored.id, is_stored=True)
        if self._database.execute(
            "SELECT 1 FROM pipelines WHERE id = ? AND has_learned", stored.id
        ):
            if spec.weights is not None:
                _check_readable(Path(spec.weights))
            raise ConflictError(
                f"{self._path} holds trained weights for another model named '{spec.name}'; "
                "rename the spec, or start without it and replace or delete that pipeline"
            )
        logger.warning("the spec of '%s' has changed, and replaces the stored one", spec.name)
        return given


def _model_digest(spec: PipelineSpec) -> str:
    """A digest of the fields that decide what training gives. Placement is not among them."""
    fields = spec.model_dump(mode="json", exclude=_NOT_OF_THE_MODEL, exclude_defaults=True)
    if spec.weights is not None:
        # A file that cannot be read is the pipeline's to report, if it turns out to need it.
        with suppress(OSError), open(spec.weights, "rb") as file:
            fields["weights"] = hashlib.file_digest(file, "sha256").hexdigest()
    return _digest(json.dumps(fields, sort_keys=True))


def _check_readable(weights: Path) -> None:
    """Without the file, nobody can say that the spec is of another model."""
    try:
        weights.open("rb").close()
    except OSError as error:
        raise UnreadableError(
            f"{weights}: cannot be read ({error.strerror}); put it back, or start without the spec",
            "weights",
        ) from None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
