"""One of a job's pipelines, with the process that reads and writes the shares that it is given."""

import contextlib
import os
import socket
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from hetero.data.reading.dataset import Dataset
from hetero.data.reading.files import changed_in_use
from hetero.data.reading.pieces import stamp_of
from hetero.data.reading.shares import Share
from hetero.data.results.parquet import KeptCheck, write_parts
from hetero.data.stores import Location, Url
from hetero.errors import SpecError, UserError, explaining_os_errors
from hetero.jobs.pace import what_set_the_pace
from hetero.jobs.row_store import RowStore, Stored, open_row_store
from hetero.jobs.run_batches import BadRow, BatchRunner
from hetero.jobs.run_job import ROW_STORE, JobOptions, Rows, error_lines, identity_of_job
from hetero.jobs.shared_folder import SharedRows, make_folder, owner_of
from hetero.modules import Blueprint
from hetero.pipeline.identity import Identity
from hetero.pipeline.pipeline import Pipeline
from hetero.scratch import scratch_folder
from hetero.spec import PipelineSpec

ERRORS = "errors.jsonl"
_SAVE_SECONDS_ON_DISK, _SAVE_SECONDS_IN_STORE = 0.5, 2.0


class Survey(NamedTuple):
    total: int
    stored: int  # of those, by earlier runs
    digest: str
    files_digest: str | None
    kept: KeptCheck


class Task(NamedTuple):
    number: int
    share: Share
    rows: Location  # the folder of all shares' finished rows
    first_row: int = 0
    files_digest: str | None = None
    schema: Any = None  # the narrowest that its parts may have


class Progress(NamedTuple):
    share: int
    done: int
    skipped: int


@dataclass
class Outcome:
    done: int
    skipped: int = 0
    bad_row: UserError | None = None  # at which it stopped, and so wrote no parts
    folder: str = ""  # of its parts and its errors, among the job's `parts`
    parts: list[str] = field(default_factory=list)
    schema: Any = None
    pace: str = ""


@dataclass
class ShareRunner:
    """It is pickled before any of its methods is called."""

    spec: PipelineSpec
    options: JobOptions
    dataset: Dataset
    folder: Location
    owner: str
    parts: Location
    stamps: Mapping[Path, tuple[int, int]]  # of local files, as the command sees them
    start_pipeline: Callable[[], Pipeline]
    report: Callable[[Progress], None] = lambda progress: None
    _pipeline: "Pipeline | None" = None
    _seconds = 0.0  # spent on shares

    def check_paths(self) -> None:
        for path, stamp in self.stamps.items():
            if (found := stamp_of(path)) != stamp:
                raise _unseen(path, "has another file at" if any(found) else "cannot see")
        if owner_of(self.folder) != self.owner:
            raise _unseen(self.options.output.location, "cannot see")
        for table in self.dataset.tables:
            table.stamp_anew()

    def import_modules(self) -> None:
        """Now, since the pipelines of one node start in turn."""
        Blueprint(self.spec).check()

    def survey(self, task: Task) -> Survey:
        rows = Rows(self.spec, self.options, self.dataset.only(task.share))
        stored = SharedRows(task.rows, task.number).count()
        return Survey(rows.count, stored, rows.digest(), rows.files_digest, rows.kept_check)

    def start(self) -> Identity:
        self._pipeline = self.start_pipeline()
        self._batches = BatchRunner(self._pipeline, self.options.batch_size)
        return identity_of_job(self.spec, self._pipeline)

    def run(self, task: Task) -> Outcome:
        """Computes the rows that are not finished yet, and writes all of them as parts."""
        assert self._pipeline is not None
        began = time.monotonic()
        rows = Rows(self.spec, self.options, self.dataset.only(task.share))
        if rows.files_digest != task.files_digest:
            raise changed_in_use(self.options.data)
        with (
            scratch_folder("hetero-share-") as scratch,
            open_row_store(scratch / ROW_STORE) as store,
        ):
            shared = SharedRows(task.rows, task.number)
            for stored in shared.read():
                store.add_stored(stored)
            outcome = Outcome(before := store.count())
            self._compute(task, rows, store, shared, outcome)
            if outcome.bad_row is None:
                with explaining_os_errors(f"write {self.options.output}"):
                    self._write(task, rows, store, scratch, outcome)
        self._seconds += time.monotonic() - began
        if outcome.done > before:
            outcome.pace = what_set_the_pace(self._pipeline, self._seconds)
        return outcome

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()

    def _compute(
        self, task: Task, rows: Rows, store: RowStore, shared: SharedRows, outcome: Outcome
    ) -> None:
        pause = _SAVE_SECONDS_IN_STORE if isinstance(self.parts, Url) else _SAVE_SECONDS_ON_DISK
        unsaved: list[Stored] = []
        due = time.monotonic() + pause
        try:
            for result in rows.compute(self._batches, store) if outcome.done < rows.count else ():
                if not isinstance(result, BadRow):
                    unsaved.append(result)
                    outcome.done += len(result.numbers)
                elif self.options.skips_bad_rows:
                    outcome.skipped += 1
                else:
                    outcome.bad_row = result.error
                    break
                if time.monotonic() > due:
                    shared.add(unsaved)
                    unsaved, due = [], time.monotonic() + pause
                self.report(Progress(task.number, outcome.done, outcome.skipped))
        except BaseException:
            with contextlib.suppress(Exception):  # they are computed again
                shared.add(unsaved)
            raise
        shared.add(unsaved)

    def _write(
        self, task: Task, rows: Rows, store: RowStore, scratch: Path, outcome: Outcome
    ) -> None:
        """Each attempt at a share has a folder of its own, and the command takes one of them."""
        outcome.folder = f"{task.number}-{uuid.uuid4().hex}"
        target = self.parts / outcome.folder
        local = scratch / "parts" if isinstance(target, Url) else target
        make_folder(local)
        write_parts(local, partial(rows.chunks, store), task.schema)
        outcome.parts = sorted(os.listdir(local))
        outcome.schema = pq.read_schema(local / outcome.parts[0])
        if outcome.skipped:
            with (local / ERRORS).open("wb") as file:
                file.writelines(error_lines(store, task.first_row))
        if isinstance(target, Url):
            for name in os.listdir(local):
                (target / name).upload(local / name)


def _unseen(path: Location, how: str) -> SpecError:
    return SpecError(
        f"a node of the cluster ({socket.gethostname()}) {how} {path}, and with --parallel each "
        "pipeline reads and writes its own files; use a disk that all nodes share, or a URL"
    )
