"""`hetero tune`: measures a spec, predicts what would be faster, and tries that.

The batch size is swept on the running pipeline. Other devices, replicas or threads need a new
start, which takes seconds, so only the few that the measurements speak for are tried.
"""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hetero.data.batches import Batch, join_results, split_rows
from hetero.errors import DeadlineError, HeteroError, UserError
from hetero.pipeline.pipeline import Pipeline
from hetero.pipeline.planning import Planner
from hetero.pipeline.rows.agreement import agree, tolerance_for
from hetero.scheduler import Resources
from hetero.scheduler.profile import Profile
from hetero.spec import PipelineSpec
from hetero.tuning import profiling
from hetero.tuning.batch_sizes import best_batch_size
from hetero.tuning.drafts import Draft
from hetero.tuning.prediction import WORTH_A_CHANGE, Costs, Sizing
from hetero.tuning.sample import Sample
from hetero.tuning.worker_costs import measure_costs, sizings_of
from hetero.tuning.workload import Workload

_MEASUREMENTS = 25  # that the time is divided into
_LEAST_SECONDS, _MOST_SECONDS = 0.2, 1.5  # of one
_SHARE_FOR_BATCH_SIZES = 0.35
_ROUNDS = 3
_SHARE_OF_MEMORY = 0.7
_OVERTIME_SECONDS = 30.0  # for the original, without whose rate there is no result


@dataclass(frozen=True)
class Outcome:
    """Rates are rows a second. `predicted` was known before `measured`."""

    draft: Draft
    before: float
    predicted: float
    measured: float


@dataclass(frozen=True)
class _Basis:
    """A placement that has run, and from which other sizings of it are predicted."""

    draft: Draft
    rate: float
    sizings: dict[str, Sizing]
    costs: Costs
    memory: int


class Tuner:
    """Use it once. `deadline` is by `time.monotonic()`, and `tell` gets a line for each step."""

    def __init__(
        self,
        draft: Draft,
        sample: Sample,
        start: Callable[[PipelineSpec], Pipeline],
        resources: Resources,
        *,
        deadline: float,
        profile: Profile | None = None,
        tell: Callable[[str], None] = lambda line: None,
    ) -> None:
        self._original = draft
        self._sample = sample
        self._start = start
        self._resources = resources
        self._deadline = deadline
        self._profile = profile
        self._tell = tell
        self._size = sample.fixed_size or draft.batch_size
        self._best: Outcome | None = None
        self._basis: _Basis | None = None

    def run(self) -> Outcome:
        """The fastest that gave the original's answers, which may be the original."""
        try:
            if self._measure_original():
                self._try_devices()
                self._try_sizings()
        except _OutOfTime:
            self._tell("the time is up, so nothing more was tried; raise --max-seconds")
        if self._best is None:
            raise DeadlineError(
                f"pipeline '{self._original.spec.name}' was too slow to be measured in the time; "
                "raise --max-seconds"
            )
        return self._best

    @property
    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def _measure_original(self) -> bool:
        """False if its answers cannot be checked."""
        began = time.monotonic()
        with self._start(self._original.spec) as pipeline:
            self._start_seconds, self._plan = time.monotonic() - began, pipeline.plan
            with _closing_after(pipeline, max(self._left, 0) + _OVERTIME_SECONDS):
                self._measure_before(pipeline)
            assert self._best is not None
            with _closing_after(pipeline, self._left):
                if not self._has_same_answers(pipeline, self._size):
                    self._tell("its answers differ from run to run, so no change could be checked")
                    return False
                self._try_batch_sizes(pipeline)
                if self._may_move() and self._profile is None:
                    self._profile = profiling.measure(
                        pipeline, self._workload, self._size, self._seconds, trains=False
                    )
                self._take_as_basis(pipeline, self._best)
        return True

    def _measure_before(self, pipeline: Pipeline) -> None:
        size, left = self._size, self._left
        self._seconds = min(max(left / _MEASUREMENTS, _LEAST_SECONDS), _MOST_SECONDS)
        most = max(left / 12, self._seconds)
        workload = self._workload = Workload(pipeline, self._sample, size, self._seconds / 2, most)
        self._expected = {size: workload.answers(pipeline, size)}
        predicted = self._rate(pipeline, size, workload.rate, self._seconds / 2)
        rate = self._rate(pipeline, size, predicted, self._seconds)
        self._best = Outcome(self._original.with_devices_of(pipeline.spec), rate, predicted, rate)
        self._tell(f"as it is, in batches of {min(size, workload.rows)}: {rate:,.1f} rows/s")

    def _try_batch_sizes(self, pipeline: Pipeline) -> None:
        original, base = self._best, self._size
        assert original is not None
        if why := self._why_size_stays(pipeline):
            self._tell(f"the batch size stays, as {why}")
            return
        stop_at = self._left * (1 - _SHARE_FOR_BATCH_SIZES)
        latest = original.before

        def rate_at(size: int) -> float | None:
            nonlocal latest
            if self._left - 2 * self._workload.rows / original.before < stop_at:
                return None
            try:
                if not self._has_same_answers(pipeline, size):
                    self._tell(f"batches of {size}: the answers differ")
                    return None
                latest = self._rate(pipeline, size, latest, self._seconds * 2 / 3)
            except UserError as error:
                self._tell(f"batches of {size}: {error}")
                return None
            self._tell(f"batches of {size}: {latest:,.1f} rows/s")
            return latest

        size, predicted = best_batch_size(base, original.before, self._workload.rows, rate_at)
        if size == base:
            return
        # Both anew and by turns, since the best of many measurements is a lucky one.
        old, new = [original.before], list[float]()
        while not new or (len(new) < _ROUNDS and self._left > stop_at):
            new.append(self._rate(pipeline, size, predicted, self._seconds * 2 / 3))
            old.append(self._rate(pipeline, base, original.before, self._seconds / 3))
        before, measured = statistics.median(old), statistics.median(new)
        if measured > before * WORTH_A_CHANGE:
            self._best = Outcome(original.draft.with_batch_size(size), before, predicted, measured)
            self._size = size

    def _why_size_stays(self, pipeline: Pipeline) -> str | None:
        if self._sample.fixed_size:
            return "the spec declares its inputs' rows"
        if self._workload.rows < self._size:
            return "there is no time for whole batches"
        first = self._workload.batches(self._size)[0]
        if mixing := pipeline.rows.of_joining(tuple(pipeline.spec.outputs), first).mixing:
            return mixing
        if _joined(self._expected[self._size], self._workload.rows) is None:
            return "the outputs do not have rows of one shape"
        return None

    def _may_move(self) -> bool:
        return self._with_open_devices().spec.has_auto and (
            self._profile is not None or self._has_gpu
        )

    @property
    def _has_gpu(self) -> bool:
        return any(node.gpus for node in self._resources.nodes)

    def _with_open_devices(self) -> Draft:
        assert self._best is not None
        draft = self._original.with_batch_size(self._best.draft.batch_size)
        return draft.with_open_devices() if self._has_gpu else draft

    def _try_devices(self) -> None:
        assert self._best is not None
        if self._profile is None or not self._may_move():
            return
        draft = self._with_open_devices()
        placed = Planner(draft.spec, self._profile).choose_devices(self._resources)
        assert placed is not None
        draft = draft.with_devices_of(placed.spec)
        if _devices_of(draft) != _devices_of(self._best.draft):
            moved = ", ".join(f"{each.module} on {each.device}" for each in placed.choices)
            predicted = self._profile.batch_size / placed.seconds
            self._try(draft, f"{moved:.200}", predicted, len(self._plan.workers), is_basis=True)

    def _try_sizings(self) -> None:
        basis = self._basis
        assert basis is not None
        costs = basis.costs
        affordable = (self._left - 4 * self._measuring_seconds) / self._start_seconds_for(1)
        most_actors = max(int(affordable * 0.8) * costs.cores, 1)
        for sizings in costs.proposals(most_actors, basis.memory * _SHARE_OF_MEMORY):
            predicted = basis.rate * costs.seconds(basis.sizings) / costs.seconds(sizings)
            if self._best and predicted > self._best.measured * WORTH_A_CHANGE:
                actors = costs.count_actors(sizings)
                draft = basis.draft.with_sizings(sizings, actors, self._resources)
                self._try(draft, _in_words(sizings), predicted, actors)

    def _try(
        self, draft: Draft, change: str, predicted: float, actors: int, is_basis: bool = False
    ) -> None:
        assert self._best is not None
        if self._start_seconds_for(actors) + 3 * self._measuring_seconds > self._left:
            raise _OutOfTime
        try:
            with self._start(draft.spec) as pipeline, _closing_after(pipeline, self._left):
                if not self._has_same_answers(pipeline, self._size):
                    self._tell(f"{change}: the answers differ")
                    return
                self._rate(pipeline, self._size, predicted, self._seconds / 2)  # threads settle
                rate = self._rate(pipeline, self._size, predicted, 2 * self._seconds)
                self._tell(f"{change}: {rate:,.1f} rows/s, where {predicted:,.1f} were predicted")
                if rate > self._best.measured * WORTH_A_CHANGE:
                    self._best = replace(
                        self._best, draft=draft, predicted=predicted, measured=rate
                    )
                    if is_basis:
                        self._take_as_basis(pipeline, self._best)
        except HeteroError as error:
            self._tell(f"{change}: {error}")

    def _take_as_basis(self, pipeline: Pipeline, outcome: Outcome) -> None:
        costs, memory = measure_costs(
            pipeline, self._workload, self._size, self._seconds * 2 / 3, self._resources
        )
        sizings = sizings_of(pipeline.plan)
        self._basis = _Basis(outcome.draft, outcome.measured, sizings, costs, memory)

    def _start_seconds_for(self, actors: int) -> float:
        """Each actor takes a core while it imports torch."""
        assert self._basis is not None
        cores, first = self._basis.costs.cores, sum(len(e.replicas) for e in self._plan.workers)
        return self._start_seconds * max(actors / cores, 1) / max(first / cores, 1)

    @property
    def _measuring_seconds(self) -> float:
        return max(self._seconds, self._workload.rows / (self._best.measured if self._best else 1))

    def _rate(self, pipeline: Pipeline, size: int, expected: float, seconds: float) -> float:
        return self._workload.overlapping(pipeline, size, seconds, expected).rate

    def _has_same_answers(self, pipeline: Pipeline, size: int) -> bool:
        """As the original gave, in batches of its own size."""
        ((base, expected),) = self._expected.items()
        found, spec = self._workload.answers(pipeline, size), pipeline.spec
        tolerance = tolerance_for(spec, spec.outputs, [self._plan, pipeline.plan])
        if size == base:
            return agree(found, expected, tolerance)
        rows = self._workload.rows
        return agree(_joined(found, rows), _joined(expected, rows), tolerance)


class _OutOfTime(Exception):
    pass


@contextlib.contextmanager
def _closing_after(pipeline: Pipeline, seconds: float) -> Iterator[None]:
    """Closing ends whatever waits for the pipeline, however slow a module turns out to be."""
    timer = threading.Timer(max(seconds, 0), pipeline.close)
    timer.start()
    try:
        yield
    except HeteroError:
        if pipeline.state == "closed":
            raise _OutOfTime from None
        raise
    finally:
        timer.cancel()


def _joined(answers: list[Batch], rows: int) -> Batch | None:
    """None unless they have a row of one shape for each row of the inputs."""
    try:
        whole = join_results(answers)
    except (ValueError, RuntimeError):
        return None
    return whole if split_rows(whole, [rows]) is not None else None


def _devices_of(draft: Draft) -> list[str]:
    return [module.device for module in draft.spec.modules]


def _in_words(sizings: dict[str, Sizing]) -> str:
    return ", ".join(
        f"'{name}' ×{replicas}" + (f" with {threads} thread" if threads else "")
        for name, (replicas, threads) in sizings.items()
    )
