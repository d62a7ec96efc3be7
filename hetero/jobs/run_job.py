"""`hetero run` as a job: one row out for each row in, resumable, and whole or not at all.

Finished rows go into a hidden folder beside the output, in any order. Once all are there, they are
written out in order, beside the kept columns.
"""

import contextlib
import hashlib
import time
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol

import numpy as np

from hetero.data import TableOptions, dump_json
from hetero.data.batches import size_in_bytes
from hetero.data.reading.arrow_columns import Cells, listed
from hetero.data.reading.dataset import PATH_COLUMN, Dataset
from hetero.data.reading.files import changed_in_use
from hetero.data.reading.pieces import Piece
from hetero.data.reading.read_ahead import read_ahead
from hetero.data.results.parquet import Chunk, KeptCheck
from hetero.data.stores import Location, remove_folder
from hetero.errors import CheckpointError, InputError, SpecError, UserError
from hetero.jobs.job_output import JobOutput
from hetero.jobs.row_store import RowStore, Stored, open_row_store
from hetero.jobs.run_batches import BadRow, BatchRunner
from hetero.jobs.run_data import open_dataset
from hetero.pipeline.identity import (
    CODE,
    PRETRAINED,
    Identity,
    differences,
    digest,
    identity_of_code,
    identity_of_spec,
)
from hetero.pipeline.pipeline import Pipeline
from hetero.spec import PipelineSpec
from hetero.storage.folder_lock import locked_folder

ROW_STORE = "rows.sqlite"

_CHUNK_BYTES = 8 << 20
_MOST_KEPT_BYTES = 32 << 20  # in memory
_KINDS = (
    *("data", "partitions", "module", "input", "columns", "dtype", "outputs"),
    *(*PRETRAINED, *CODE, "weights"),
)
_FAILED = "stopped at a bad row"


@dataclass(frozen=True)
class JobOptions:
    data: Location
    output: JobOutput
    batch_size: int
    keep: Sequence[str]
    skips_bad_rows: bool
    table: TableOptions
    restarts: bool = False


class Rows:
    """Those of a dataset, or of a share of one. Making it reads them once, to check their form."""

    def __init__(self, spec: PipelineSpec, options: JobOptions, dataset: Dataset) -> None:
        self._spec, self._options, self._dataset = spec, options, dataset
        self._contents = hashlib.sha256(repr(options.table).encode())
        self._kept: list[tuple[int, Mapping[str, Cells]]] = []  # of each piece, if they are small
        self._stamps = array("I")  # of the files that each row names
        self.count, self.kept_check, kept_bytes = 0, KeptCheck(), 0
        for piece in dataset.pieces(converts=False):
            self.count += piece.count
            self._kept.append((piece.count, piece.kept))
            if (kept_bytes := kept_bytes + size_in_bytes(piece.kept)) > _MOST_KEPT_BYTES:
                self._kept.clear()
            if options.output.suffix == ".parquet":
                self.kept_check.add(piece.kept)
            paths = listed(piece.kept[PATH_COLUMN]) if dataset.has_row_files else None
            for row in range(piece.count) if piece.files else ():
                name = paths[row] if paths else ""
                stamps = piece.file_stamps(row)
                self._contents.update(repr((name, stamps)).encode())
                self._stamps.append(zlib.crc32(repr(stamps).encode()))

    @property
    def files_digest(self) -> str | None:
        """Of the files that the rows name, if they do, by their sizes and their times."""
        return self._contents.hexdigest() if self._stamps else None

    def digest(self) -> str:
        """Of those files, and of the contents of each table that begins among these rows."""
        contents = self._contents.copy()
        for table in self._dataset.tables:
            if not (table.row_groups and table.row_groups.start):
                contents.update(table.digest())
        return contents.hexdigest()

    def compute(self, runner: BatchRunner, store: RowStore) -> Iterator[Stored | BadRow]:
        """Those that the store lacks. Each is given once it is in there."""
        for result in runner.run(self._dataset, store.done_among, self._check_files):
            if isinstance(result, BadRow):
                store.add_error(result.number, str(result.error))
                yield result
            else:
                yield store.add(*result)

    def chunks(self, store: RowStore) -> Iterator[Chunk]:
        """The data is read again only for kept columns that were too large to hold."""
        done = store.count()
        step = max(1, int(_CHUNK_BYTES * done / max(store.size(), 1)))
        pieces = ((piece.count, piece.kept) for piece in self._dataset.pieces(converts=False))
        first = 0
        for count, kept in self._kept or read_ahead(pieces):
            for start in range(0, count, step):
                rows = range(first + start, first + min(start + step, count))
                places, outputs = store.read(rows)
                if len(places) or not (done or rows.start):
                    own = {name: _taken(cells, places + start) for name, cells in kept.items()}
                    yield Chunk(own, {name: outputs.get(name, []) for name in self._spec.outputs})
            first += count

    def _check_files(self, piece: Piece, rows: range, first: int) -> None:
        """Just after they were read, so that no row is kept that came from other contents."""
        for row in rows if piece.files else ():
            if zlib.crc32(repr(piece.file_stamps(row)).encode()) != self._stamps[first + row]:
                raise changed_in_use(piece.place(row))


class Ledger(Protocol):
    """Finished rows, and what they were computed from."""

    @property
    def facts(self) -> dict[str, str]: ...
    def note(self, facts: Mapping[str, str]) -> None: ...
    def clear(self, with_rows: bool) -> None: ...
    def count(self) -> int: ...


class Job:
    """What a job of one pipeline and a job of several have in common: when they may go on."""

    total: int
    _data_digest: str
    _ledger: Ledger

    def __init__(self, spec: PipelineSpec, options: JobOptions) -> None:
        self._spec = spec
        self._options = options
        output = self.output = options.output
        self._folder: Location = output.work_folder
        self._dataset = open_dataset(
            spec,
            options.data,
            options.batch_size,
            options.table,
            options.keep,
            leave_out=[*output.files(), output.errors_file],
            keeps_unicode=output.suffix == ".parquet",
        )
        for name in [*options.keep, *[PATH_COLUMN] * self._dataset.has_row_files]:
            if name in spec.outputs:
                raise SpecError(f"'{name}' is both a kept column and an output; rename the module")
        self.resumed_from = self.done = self.skipped = 0
        self.began = 0.0  # when its first pipeline was ready, by `time.monotonic`

    def summary(self) -> dict[str, int]:
        return {"rows": self.done, "skipped": self.skipped, "resumed_from": self.resumed_from}

    def printed(self) -> bytes:
        return dump_json(self.summary()) + b"\n"

    def _take_survey(self, count: int, data_digest: str, kept: KeptCheck) -> None:
        kept.finish()
        if not count:
            raise InputError(f"{self._options.data}: there are no rows; add the data")
        self.total, self._data_digest = count, data_digest

    def _admit(self, identity: Identity) -> None:
        """That of a pipeline which is about to compute."""
        self._check(identity)
        self.began = self.began or time.monotonic()

    def _stop_at(self, bad_row: UserError) -> NoReturn:
        self._ledger.note({_FAILED: "yes"})
        raise bad_row.reworded(f"{bad_row}, or pass --on-error skip")

    def _resume(self, store: Ledger) -> None:
        """Rows that were skipped are tried again. Data that was mended starts a new job."""
        self._ledger, facts = store, store.facts
        was_mended = facts.get(_FAILED) == "yes" and facts.get("data") != self._data_digest
        store.clear(with_rows=self._options.restarts or was_mended or not store.count())
        self.resumed_from = self.done = store.count()
        spec = self._spec
        if "spec" in store.facts and store.facts["spec"] != _digest_in_version_1(spec):
            raise self._outdated("the spec")
        own = identity_of_spec(spec) | {"data": self._data_digest}
        own["partitions"] = digest([dict(table.partitions) for table in self._dataset.tables])
        self._check(own | identity_of_code(spec))  # a pipeline then tells the rest
        store.note({_FAILED: "no"})

    def _check(self, identity: Identity) -> None:
        earlier, among = self._ledger.facts, self._spec.needed(self._spec.outputs)
        if found := differences(earlier, identity, _KINDS, among):
            raise self._outdated(found)
        self._ledger.note(identity)

    def _outdated(self, difference: str) -> CheckpointError:
        return CheckpointError(
            f"{self.output}: {difference} changed, and {self.resumed_from:,} rows in "
            f"{self._folder} were computed before that; undo the change to go on, or pass "
            "--restart to start again"
        )


class RunJob(Job):
    """Making one reads the data once, to check its form, count its rows and take its digest."""

    def __init__(self, spec: PipelineSpec, options: JobOptions) -> None:
        super().__init__(spec, options)
        rows = self._rows = Rows(spec, options, self._dataset)
        self._take_survey(rows.count, rows.digest(), rows.kept_check)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Holds the job's folder, and removes it at the end unless it has rows to go on from."""
        with locked_folder(self.output.work_folder, "job"):
            is_spent = False
            try:
                with self.resumed():
                    try:
                        yield
                        is_spent = True
                    finally:
                        is_spent = is_spent or not self.done
            finally:
                if is_spent:
                    remove_folder(self._folder)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[RowStore]:
        """For one who holds the folder."""
        with open_row_store(self.output.work_folder / ROW_STORE) as self._store:
            self._resume(self._store)
            yield self._store

    def compute(self, pipeline: Pipeline, after_batch: Callable[[], None]) -> None:
        identity, facts = identity_of_job(self._spec, pipeline), self._store.facts
        if "spec" in facts and facts.get("weights", identity["weights"]) != identity["weights"]:
            # A folder of version 1 has a digest of each shard by itself.
            by_shards = pipeline.state_manager.digest(is_untouched=True, joins_shards=False)
            if facts["weights"] == by_shards:
                self._store.note({"weights": identity["weights"]})
        self._admit(identity)
        runner = BatchRunner(pipeline, self._options.batch_size)
        for result in self._rows.compute(runner, self._store):
            if not isinstance(result, BadRow):
                self.done += len(result.numbers)
            elif self._options.skips_bad_rows:
                self.skipped += 1
            else:
                self._stop_at(result.error)
            after_batch()
        self._store.commit()

    def publish(self) -> None:
        for table in self._dataset.tables:
            table.check_unchanged()
        before = self._rows.files_digest
        if before and Rows(self._spec, self._options, self._dataset).files_digest != before:
            raise changed_in_use(self._options.data)
        errors = error_lines(self._store) if self.skipped else None
        self.output.publish(partial(self._rows.chunks, self._store), errors)


def identity_of_job(spec: PipelineSpec, pipeline: Pipeline) -> Identity:
    """Of a pipeline that has run nothing yet."""
    state = pipeline.state_manager
    return state.identity | identity_of_spec(spec) | {"weights": state.digest(is_untouched=True)}


def error_lines(store: RowStore, first_row: int = 0) -> Iterator[bytes]:
    for number, text in store.errors():
        yield dump_json({"row": first_row + number, "error": text}) + b"\n"


def _taken(column: Any, places: np.ndarray) -> Any:
    return [column[at] for at in places] if isinstance(column, list) else column.take(places)


def _digest_in_version_1(spec: PipelineSpec) -> str:
    """All that a job's folder knew of its spec before it had an identity."""
    left_out: Any = dict.fromkeys(
        ["workers", "fallback", "batching", "max_memory", "weights"], True
    )
    left_out["modules"] = {"__all__": {"overlap", "compile"}}
    fields = spec.model_dump_json(exclude=left_out, exclude_defaults=True)
    return hashlib.sha256(fields.encode()).hexdigest()
