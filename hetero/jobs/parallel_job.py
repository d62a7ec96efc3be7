"""A job whose data is divided into shares, for several pipelines. No row passes through here."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, Protocol

from hetero.data.reading.pieces import stamp_of
from hetero.data.reading.shares import shares_of_row_files, shares_of_tables, size_of
from hetero.data.results.parquet import KeptCheck, widened
from hetero.data.stores import opened, remove_folder
from hetero.errors import HeteroError
from hetero.jobs.run_job import ROW_STORE, Job, JobOptions, RunJob
from hetero.jobs.share_runner import ERRORS, Outcome, Progress, ShareRunner, Survey, Task
from hetero.jobs.shared_folder import SharedFolder, SharedRows
from hetero.pipeline.identity import digest
from hetero.pipeline.pipeline import Pipeline
from hetero.spec import PipelineSpec
from hetero.storage.folder_lock import locked_folder

# Enough that the pipelines end at about the same time, also if a later run has more of them.
_SHARES_A_PIPELINE, _LEAST_SHARES = 8, 64
_SHARE_BYTES = 256 << 20
_BATCHES_AT_ONCE = 256


class Runners(Protocol):
    """Copies of a `ShareRunner`, whose methods are called by name. See `hetero.actors.pool`."""

    def open(self, runner: Any, most: int) -> None: ...
    def prepare(
        self, method: str, on_result: Callable[[Any], None], reserves: bool = False
    ) -> None: ...
    def map(
        self, method: str, items: Sequence[Any], on_report: Callable[[Any], None]
    ) -> Iterator[tuple[Any, Any]]: ...
    def close(self) -> None: ...


class OwnRunner:
    """One runner, in this process."""

    _runner: ShareRunner | None = None

    def open(self, runner: ShareRunner, most: int) -> None:
        self._runner = runner

    def prepare(
        self, method: str, on_result: Callable[[Any], None], reserves: bool = False
    ) -> None:
        on_result(getattr(self._runner, method)())

    def map(
        self, method: str, items: Sequence[Any], on_report: Callable[[Any], None]
    ) -> Iterator[tuple[Any, Any]]:
        assert self._runner is not None
        self._runner.report = on_report
        return ((item, getattr(self._runner, method)(item)) for item in items)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()


class ParallelJob(Job):
    def __init__(self, spec: PipelineSpec, options: JobOptions, pipelines: int) -> None:
        super().__init__(spec, options)
        self.pace = ""
        self._pipelines = pipelines
        self._outcomes: dict[int, Outcome] = {}

    @contextlib.contextmanager
    def opened(
        self, runners: Runners, start: Callable[[], Pipeline], files: Sequence[Path] = ()
    ) -> Iterator[None]:
        """Has the runners check and count the data. They must be able to see `files` as well."""
        self._runners = runners
        with locked_folder(self.output.work_folder, "job"):
            shared = SharedFolder(self.output, self._options.restarts, self._most_shares())
            self._shared, self._folder, is_finished = shared, shared.path, False
            try:
                with contextlib.closing(runners):
                    self._open_runners(start, files)
                    self._survey()
                    self._resume(shared)
                    self._take_over_rows_of_one_pipeline()
                    yield
                is_finished = True
            finally:
                with contextlib.suppress(HeteroError, OSError):  # it is only left over
                    if is_finished or not shared.has_rows():
                        shared.remove()
                        if not (self.output.work_folder / ROW_STORE).exists():
                            remove_folder(self.output.work_folder)

    def compute(self, after_batch: Callable[[], None]) -> None:
        self._runners.prepare("start", self._admit, reserves=True)
        stored = [survey.stored if self.resumed_from else 0 for survey in self._surveys]
        self._progress = {number: (count, 0) for number, count in enumerate(stored)}
        tasks = [task for task in self._tasks() if self._surveys[task.number].total]
        tasks.sort(key=lambda task: stored[task.number] == self._surveys[task.number].total)
        while tasks:
            self._run(tasks, after_batch)
            # All parts have one schema. A share whose rows did not show all of it is written again.
            schemas = {number: outcome.schema for number, outcome in self._written().items()}
            schema = reduce(widened, schemas.values(), None)
            narrower = {number for number, own in schemas.items() if own != schema}
            tasks = [t._replace(schema=schema) for t in self._tasks() if t.number in narrower]
        self._runners.close()

    def publish(self) -> None:
        for table in self._dataset.tables:
            table.check_unchanged()
        self._shared.check_is_own()
        folder, written = self._shared.parts, self._written().values()
        parts = [folder / outcome.folder / name for outcome in written for name in outcome.parts]
        self.output.publish_written(parts, self._errors() if self.skipped else None)

    def _most_shares(self) -> int:
        most = max(_SHARES_A_PIPELINE * self._pipelines, _LEAST_SHARES)
        if files := self._dataset.row_file_count:
            return min(most, max(files // self._options.batch_size, self._pipelines))
        return max(most, sum(map(size_of, self._dataset.tables)) // _SHARE_BYTES)

    def _open_runners(self, start: Callable[[], Pipeline], files: Sequence[Path]) -> None:
        dataset, shared = self._dataset, self._shared
        if dataset.has_row_files:
            self.shares = shares_of_row_files(dataset.row_file_count, shared.most_shares)
            read = [dataset.row_file(share.row_files.start) for share in self.shares]
        else:
            self.shares = shares_of_tables(dataset.tables, shared.most_shares)
            read = [table.path for table in dataset.tables]
        stamps = {path: stamp_of(path) for path in [*read, *files] if isinstance(path, Path)}
        folders = shared.path, shared.owner, shared.parts
        runner = ShareRunner(self._spec, self._options, dataset, *folders, stamps, start)
        self._runners.open(runner, len(self.shares))
        self._runners.prepare("check_paths", lambda _: None)
        self._runners.prepare("import_modules", lambda _: None)

    def _survey(self) -> None:
        tasks = [Task(number, share, self._shared.rows) for number, share in enumerate(self.shares)]
        results = self._runners.map("survey", tasks, lambda _: None)
        found = {task.number: survey for task, survey in results}
        self._surveys: list[Survey] = [found[task.number] for task in tasks]
        self._kept = KeptCheck()
        for survey in self._surveys:
            self._kept.include(survey.kept)
        self._shared.stored = sum(survey.stored for survey in self._surveys)
        contents = digest([(survey.total, survey.digest) for survey in self._surveys])
        self._take_survey(sum(survey.total for survey in self._surveys), contents, self._kept)

    def _tasks(self) -> list[Task]:
        firsts = accumulate((survey.total for survey in self._surveys), initial=0)
        rows, schema = self._shared.rows, self._kept.schema
        return [
            Task(number, self.shares[number], rows, first, survey.files_digest, schema)
            for number, (survey, first) in enumerate(zip(self._surveys, firsts, strict=False))
        ]

    def _take_over_rows_of_one_pipeline(self) -> None:
        """Those that a run without --parallel has finished."""
        if not (path := self.output.work_folder / ROW_STORE).exists():
            return
        with RunJob(self._spec, self._options).resumed() as store:
            self._check({key: value for key, value in store.facts.items() if key != "data"})
            for task, survey in zip(self._tasks(), self._surveys, strict=True):
                shared = SharedRows(task.rows, task.number)
                stored = store.stored_among(range(task.first_row, task.first_row + survey.total))
                while batches := list(islice(stored, _BATCHES_AT_ONCE)):
                    shared.add(batches)
                self._surveys[task.number] = survey._replace(stored=shared.count())
        path.unlink()
        self.resumed_from = self.done = sum(survey.stored for survey in self._surveys)

    def _run(self, tasks: list[Task], after_batch: Callable[[], None]) -> None:
        def note(progress: Progress) -> None:
            done, skipped = self._progress[progress.share]
            if (done, skipped) != progress[1:]:
                self._progress[progress.share] = progress.done, progress.skipped
                self.done += progress.done - done
                self.skipped += progress.skipped - skipped
                after_batch()

        for task, outcome in self._runners.map("run", tasks, note):
            if outcome.bad_row is not None:
                self._stop_at(outcome.bad_row)
            self._shared.check_is_own()
            self._outcomes[task.number], self.pace = outcome, outcome.pace or self.pace
            note(Progress(task.number, outcome.done, outcome.skipped))

    def _written(self) -> dict[int, Outcome]:
        """In order, those with rows. An output of no rows still has a part, with its columns."""
        ordered = sorted(self._outcomes.items())
        return dict([item for item in ordered if item[1].done] or ordered[:1])

    def _errors(self) -> Iterator[bytes]:
        for _, outcome in sorted(self._outcomes.items()):
            if outcome.skipped:
                with opened(self._shared.parts / outcome.folder / ERRORS) as file:
                    yield file.read()
