"""`hetero run` as a job: one row out for each row in, resumable, and whole or not at all.

Finished rows go into a hidden folder beside the output, in any order. Once all are there, they are
written out in order, beside the kept columns.
"""

import contextlib
import hashlib
import shutil
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetero.data import TableOptions, dump_json
from hetero.data.batches import size_in_bytes
from hetero.data.reading.arrow_columns import Cells, listed
from hetero.data.reading.dataset import PATH_COLUMN
from hetero.data.reading.files import changed_in_use
from hetero.data.reading.pieces import Piece
from hetero.data.reading.read_ahead import read_ahead
from hetero.data.results.parquet import Chunk, KeptCheck
from hetero.data.stores import Location
from hetero.errors import CheckpointError, InputError, SpecError
from hetero.jobs.job_output import JobOutput
from hetero.jobs.row_store import RowStore, open_row_store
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


class RunJob:
    """Making one reads the data once, to check its form, count its rows and take its digest."""

    def __init__(self, spec: PipelineSpec, options: JobOptions) -> None:
        self._spec = spec
        self._options = options
        output = self.output = options.output
        self._folder = output.work_folder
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
        self.total, self._data_digest = self._survey()
        self.resumed_from = self.done = self.skipped = 0

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Holds the job's folder, and removes it at the end unless it has rows to go on from."""
        with locked_folder(self._folder, "job"):
            is_spent = False
            try:
                with open_row_store(self._folder / "rows.sqlite") as self._store:
                    self._resume(self._store)
                    try:
                        yield
                        is_spent = True
                    finally:
                        is_spent = is_spent or not self.done
            finally:
                if is_spent:
                    shutil.rmtree(self._folder, ignore_errors=True)

    def compute(self, pipeline: Pipeline, after_batch: Callable[[], None]) -> None:
        store = self._store
        state = pipeline.state_manager
        weights = {"weights": state.digest(is_untouched=True)}
        self._check(state.identity | identity_of_spec(self._spec) | weights)
        runner = BatchRunner(pipeline, self._options.batch_size)
        for result in runner.run(self._dataset, store.done_among, self._check_files):
            if not isinstance(result, BadRow):
                store.add(*result)
                self.done += len(result.numbers)
            elif self._options.skips_bad_rows:
                store.add_error(result.number, str(result.error))
                self.skipped += 1
            else:
                store.note({_FAILED: "yes"})
                raise result.error.reworded(f"{result.error}, or pass --on-error skip")
            after_batch()
        store.commit()

    def publish(self) -> None:
        for table in self._dataset.tables:
            table.check_unchanged()
        if self._stamps and self._survey() != (self.total, self._data_digest):
            raise changed_in_use(self._options.data)
        errors = self._store.errors()
        lines = (dump_json({"row": number, "error": text}) + b"\n" for number, text in errors)
        self.output.publish(self._chunks, lines if self.skipped else None)

    def summary(self) -> dict[str, int]:
        return {"rows": self.done, "skipped": self.skipped, "resumed_from": self.resumed_from}

    def printed(self) -> bytes:
        return dump_json(self.summary()) + b"\n"

    def _survey(self) -> tuple[int, str]:
        """A table counts by its contents, and a file that a row names by its size and its time."""
        contents = hashlib.sha256(repr(self._options.table).encode())
        count, kept_bytes, check = 0, 0, KeptCheck()
        self._kept: list[tuple[int, Mapping[str, Cells]]] = []  # of each piece, if they are small
        self._stamps = array("I")  # of the files that each row names
        for piece in self._dataset.pieces(converts=False):
            count += piece.count
            self._kept.append((piece.count, piece.kept))
            if (kept_bytes := kept_bytes + size_in_bytes(piece.kept)) > _MOST_KEPT_BYTES:
                self._kept.clear()
            if self.output.suffix == ".parquet":
                check.add(piece.kept)
            paths = listed(piece.kept[PATH_COLUMN]) if self._dataset.has_row_files else None
            for row in range(piece.count) if piece.files else ():
                name = paths[row] if paths else ""
                stamps = piece.file_stamps(row)
                contents.update(repr((name, stamps)).encode())
                self._stamps.append(zlib.crc32(repr(stamps).encode()))
        check.finish()
        for table in self._dataset.tables:
            contents.update(table.digest())
        if not count:
            raise InputError(f"{self._options.data}: there are no rows; add the data")
        return count, contents.hexdigest()

    def _check_files(self, piece: Piece, rows: range, first: int) -> None:
        """Just after they were read, so that no row is kept that came from other contents."""
        for row in rows if piece.files else ():
            if zlib.crc32(repr(piece.file_stamps(row)).encode()) != self._stamps[first + row]:
                raise changed_in_use(piece.place(row))

    def _resume(self, store: RowStore) -> None:
        """Rows that were skipped are tried again. Data that was mended starts a new job."""
        facts = store.facts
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
        earlier, among = self._store.facts, self._spec.needed(self._spec.outputs)
        if found := differences(earlier, identity, _KINDS, among):
            raise self._outdated(found)
        self._store.note(identity)

    def _outdated(self, difference: str) -> CheckpointError:
        return CheckpointError(
            f"{self.output}: {difference} changed, and {self.resumed_from:,} rows in "
            f"{self._folder} were computed before that; undo the change to go on, or pass "
            "--restart to start again"
        )

    def _chunks(self) -> Iterator[Chunk]:
        """The data is read again only for kept columns that were too large to hold."""
        step = max(1, int(_CHUNK_BYTES * self.done / max(self._store.size(), 1)))
        pieces = ((piece.count, piece.kept) for piece in self._dataset.pieces(converts=False))
        first = 0
        for count, kept in self._kept or read_ahead(pieces):
            for start in range(0, count, step):
                rows = range(first + start, first + min(start + step, count))
                places, outputs = self._store.read(rows)
                if len(places) or not (self.done or rows.start):
                    own = {name: _taken(cells, places + start) for name, cells in kept.items()}
                    yield Chunk(own, {name: outputs.get(name, []) for name in self._spec.outputs})
            first += count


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
