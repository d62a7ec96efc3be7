"""`hetero tune`: measures a spec, predicts what would be faster, and tries that.

Batch sizes are tried on whichever pipeline is running. Other devices, replicas or threads need a
new start, which takes seconds, so only the few that the measurements speak for are tried.
So do another precision and compiling, whose gain nothing predicts.
"""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hetero.errors import DeadlineError, HeteroError, UserError
from hetero.pipeline.pipeline import Pipeline
from hetero.pipeline.planning import Planner
from hetero.scheduler import Resources
from hetero.scheduler.profile import Profile
from hetero.spec import PipelineSpec
from hetero.tuning import profiling
from hetero.tuning.answers import Answers
from hetero.tuning.arithmetic import Arithmetic, Change
from hetero.tuning.drafts import Draft
from hetero.tuning.prediction import WORTH_A_CHANGE, Costs, Sizing, best_batch_size
from hetero.tuning.sample import Sample
from hetero.tuning.worker_costs import measure_costs, sizings_of
from hetero.tuning.workload import Workload

_MEASUREMENTS = 30  # that the time is divided into
_LEAST_SECONDS, _MOST_SECONDS = 0.2, 1.0  # of one
_SHARE_FOR_A_PASS = 0.08  # at most, of the time that is left
_SHARE_FOR_BATCH_SIZES = 0.5
_SHARE_FOR_A_START = 0.8
_SHARE_OF_MEMORY = 0.7
_NEARLY_AS_FAST = 0.9
_ROUNDS = 3
_MOST_TRIALS = 3
_WORTH_OTHER_ARITHMETIC = 1.1  # it costs accuracy, or time at each start
_LEAST_COMPILING_SECONDS = 20.0
_MOST_ROWS = 4096  # in a batch
_OVERTIME_SECONDS = 30.0  # for the original, without whose rate there is no result


@dataclass(frozen=True)
class Outcome:
    """Rates are rows a second. `predicted` was known before `measured`.

    `error` is the largest relative one of any row, and is measured only under a tolerance.
    """

    draft: Draft
    before: float
    predicted: float
    measured: float
    error: float = 0.0


class _Basis(NamedTuple):
    """What was measured of the best pipeline so far, from which others are predicted."""

    size: int
    rate: float
    sizings: dict[str, Sizing]
    costs: Costs
    memory: int


class _OutOfTime(Exception):
    pass


class Tuner:
    """Use it once. `deadline` is by `time.monotonic()`, and `tell` gets a line for each step.

    With a `tolerance`, the relative error that a row may have, it tries other precisions too.
    """

    # Known once the original has run.
    _best: Outcome
    _size: int  # the best's batch size, as far as there is time for whole batches
    _seconds: float  # for one measurement
    _workload: Workload
    _answers: Answers
    _bases: list[_Basis]
    _arithmetic: Arithmetic

    def __init__(
        self,
        draft: Draft,
        sample: Sample,
        start: Callable[[PipelineSpec], Pipeline],
        resources: Resources,
        *,
        deadline: float,
        profile: Profile | None = None,
        tolerance: float | None = None,
        tell: Callable[[str], None] = lambda line: None,
    ) -> None:
        self._original = draft
        self._sample = sample
        self._start = start
        self._resources = resources
        self._has_gpu = any(node.gpus for node in resources.nodes)
        self._deadline = deadline
        self._profile = profile
        self._tolerance = tolerance
        self._tell = tell
        self._last_start = 0.0, 1  # its seconds, and its actors

    def run(self) -> Outcome:
        """The fastest that gave the original's answers, which may be the original."""
        try:
            if self._study_original():
                self._try_devices()
                self._try_precisions()
                self._try_sizings()
                self._try_compiling()
        except _OutOfTime:
            self._tell("the time is up, so nothing more was tried; raise --max-seconds")
        return self._best

    @property
    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def _study_original(self) -> bool:
        """False if its answers cannot be checked."""
        with self._started(self._original) as pipeline:
            try:
                with _closing_after(pipeline, max(self._left, 0) + _OVERTIME_SECONDS):
                    self._measure_before(pipeline)
            except _OutOfTime:
                raise DeadlineError(
                    f"pipeline '{pipeline.spec.name}' was too slow to be measured in the time; "
                    "raise --max-seconds"
                ) from None
            with _closing_after(pipeline, self._left):
                if not self._answers.are_given_by(pipeline, self._size):
                    self._tell("its answers differ from run to run, so no change could be checked")
                    return False
                if why := self._why_size_stays(pipeline):
                    self._tell(f"the batch size stays, as {why}")
                self._study(pipeline, is_original=True)
                if self._has_gpu and self._profile is None and self._opened().spec.has_auto:
                    self._profile = profiling.measure(
                        pipeline, self._workload, self._size, self._seconds, trains=False
                    )
        return True

    def _measure_before(self, pipeline: Pipeline) -> None:
        size, left = self._sample.fixed_size or self._original.batch_size, self._left
        self._seconds = min(max(left / _MEASUREMENTS, _LEAST_SECONDS), _MOST_SECONDS)
        longest = max(left * _SHARE_FOR_A_PASS, self._seconds)
        self._workload = Workload(pipeline, self._sample, size, self._seconds / 2, longest)
        self._size = self._workload.size
        self._answers = Answers(pipeline, self._workload, self._size, self._tolerance)
        self._arithmetic = Arithmetic(pipeline)
        predicted = self._rate(pipeline, self._size, self._workload.rate)
        rate = self._rate(pipeline, self._size, predicted, 1.5)
        self._best = Outcome(self._original.with_devices_of(pipeline.spec), rate, predicted, rate)
        self._tell(f"as it is, in batches of {self._size}: {rate:,.1f} rows/s")

    def _study(self, pipeline: Pipeline, is_original: bool = False) -> None:
        """For the best pipeline so far, while it runs."""
        rates: dict[int, float] = {}
        if not self._why_size_stays(pipeline):
            self._try_batch_sizes(pipeline, is_original, rates)
        self._bases = [self._basis_at(pipeline, self._size, self._best.measured)]
        # A larger batch that gains nothing now may relieve the worker that replicas leave slowest.
        size = max(rates, default=0)
        if (
            size > self._size
            and rates[size] > self._best.measured * _NEARLY_AS_FAST
            and self._proposal(self._bases[0])[0] > self._best.measured * WORTH_A_CHANGE
            and self._answers.are_given_by(pipeline, size)
        ):
            self._bases.append(self._basis_at(pipeline, size, rates[size]))

    def _basis_at(self, pipeline: Pipeline, size: int, rate: float) -> _Basis:
        costs, memory = measure_costs(
            pipeline, self._workload, size, self._seconds, self._resources
        )
        return _Basis(size, rate, sizings_of(pipeline.plan), costs, memory)

    def _why_size_stays(self, pipeline: Pipeline) -> str | None:
        if self._sample.fixed_size:
            return "the spec declares its inputs' rows"
        if own := pipeline.spec.unbatched_class(pipeline.spec.outputs):
            return f"only you can say, by `batching`, that '{own.name}' keeps its rows apart"
        if self._workload.size < self._original.batch_size:
            return "there is no time for whole batches"
        first = self._workload.batches(self._workload.size)[0]
        if mixing := pipeline.rows.of_joining(tuple(pipeline.spec.outputs), first).mixing:
            return mixing
        if not self._answers.have_rows:
            return "the outputs do not have rows of one shape"
        return "the answers differ with the batch" if self._answers.vary(pipeline) else None

    def _try_batch_sizes(
        self, pipeline: Pipeline, is_original: bool, rates: dict[int, float]
    ) -> None:
        """It adds what it measures to `rates`."""
        workload, base, known = self._workload, self._size, self._best.measured
        stop_at, fastest = self._left * (1 - _SHARE_FOR_BATCH_SIZES), known

        planner = Planner(self._opened().spec, self._profile)
        fitting = max(planner.most_rows(pipeline.spec, self._resources), base)

        def rate_at(size: int) -> float | None:
            nonlocal fastest
            if size > fitting:
                self._tell(f"batches of {size}: not tried, as the chosen devices have no room")
                return None
            if self._left - workload.least_rows(pipeline, size) / fastest < stop_at:
                self._tell(f"batches of {size}: not tried, for want of time")
                return None
            try:
                rate = self._rate(pipeline, size, fastest)
                if rate > known and not self._answers.are_given_by(pipeline, size):
                    self._tell(f"batches of {size}: the answers differ")
                    return None
            except UserError as error:
                self._tell(f"batches of {size}: {error}")
                return None
            self._tell(f"batches of {size}: {rate:,.1f} rows/s")
            fastest, rates[size] = max(fastest, rate), rate
            return rate

        most = min(workload.most_rows, _MOST_ROWS)
        size, predicted = best_batch_size(
            base, known, most // workload.rows * workload.rows or most, rate_at
        )
        if size == base:
            return
        # Both anew and by turns, since the best of many measurements is a lucky one.
        old, new = [known], [self._rate(pipeline, size, predicted)]
        while len(new) < _ROUNDS and self._left > stop_at:
            old.append(self._rate(pipeline, base, known, 0.5))
            new.append(self._rate(pipeline, size, predicted))
        earlier, measured = statistics.median(old), statistics.median(new)
        before = earlier if is_original else self._best.before
        if measured > max(earlier, before) * WORTH_A_CHANGE:
            draft, error = self._best.draft.with_batch_size(size), self._error(size)
            self._best = Outcome(draft, before, predicted, measured, error)
            self._size = size

    def _opened(self) -> Draft:
        """The original, with every device that may be chosen still open."""
        draft = self._original.with_batch_size(self._best.draft.batch_size)
        return draft.with_open_devices() if self._has_gpu else draft

    def _try_devices(self) -> None:
        draft, profile = self._opened(), self._profile
        placed = profile and Planner(draft.spec, profile).choose_devices(self._resources)
        if profile and placed and _devices_of(placed.spec) != _devices_of(self._best.draft.spec):
            moves = ", ".join(f"'{each.module}' on {each.device}" for each in placed.choices)
            actors = len({module.worker for module in placed.spec.modules})
            predicted = profile.batch_size / placed.seconds
            self._try(
                draft.with_devices_of(placed.spec), self._size, f"{moves:.200}", predicted, actors
            )

    def _try_precisions(self) -> None:
        """Each type in the place of the original's, and then 8 bits with the best, or with that."""
        if self._tolerance is None:
            return
        base = self._best.draft
        for of_type in self._arithmetic.types(base.spec, self._has_gpu):
            self._try_arithmetic(base, of_type)
        change, typed = self._arithmetic.quantizing(base.spec), self._best.draft
        if change and not self._try_arithmetic(typed, change) and typed is not base:
            self._try_arithmetic(base, change._replace(words=f"{change.words} alone"))

    def _try_compiling(self) -> None:
        if change := self._arithmetic.compiling(self._best.draft.spec):
            self._try_arithmetic(self._best.draft, change, _LEAST_COMPILING_SECONDS)

    def _try_arithmetic(self, base: Draft, change: Change, more_seconds: float = 0.0) -> bool:
        """Whether it is the new best. A slower one is told by its first measurement."""
        best, size = self._best, self._size
        if self._last_start[0] + self._trial_seconds + more_seconds > self._left:
            self._tell(f"{change.words}: not tried, for want of time; raise --max-seconds")
            return False
        draft, wanted = base.with_module_fields(change.fields), best.measured
        wanted *= _WORTH_OTHER_ARITHMETIC
        try:
            with self._start(draft.spec) as pipeline, _closing_after(pipeline, self._left):
                is_right = self._answers.are_given_by(pipeline, size)
                error = self._error(size)
                with_error = "" if self._tolerance is None else f", with an error of {error:.2g}"
                if not is_right:
                    self._tell(f"{change.words}: the answers differ{with_error}")
                    return False
                rates = [self._rate(pipeline, size, best.measured)]
                while len(rates) < _ROUNDS and rates[-1] > wanted:
                    rates.append(self._rate(pipeline, size, rates[0]))
            is_faster = min(rates) > wanted and self._wins_again(min(rates))
        except _OutOfTime:
            self._tell(f"{change.words}: given up, for want of time; raise --max-seconds")
            raise
        except HeteroError as failure:
            self._tell(f"{change.words}: failed: {failure}")
            return False
        rate, verdict = statistics.median(rates), "kept" if is_faster else "not kept"
        self._tell(f"{change.words}: {rate:,.1f} rows/s{with_error}; {verdict}")
        if is_faster:
            self._best = Outcome(draft, best.before, rates[0], rate, error)
            gain = rate / best.measured
            self._bases = [basis._replace(rate=basis.rate * gain) for basis in self._bases]
        return is_faster

    def _wins_again(self, rate: float) -> bool:
        """Against a new measurement of the best so far, whose first may have met a busy machine."""
        if self._last_start[0] + self._trial_seconds > self._left * _SHARE_FOR_A_START:
            return True
        with self._start(self._best.draft.spec) as pipeline, _closing_after(pipeline, self._left):
            again = [self._rate(pipeline, self._size, self._best.measured) for _ in range(2)]
        return rate > max(again) * _WORTH_OTHER_ARITHMETIC

    def _error(self, size: int) -> float:
        return self._answers.errors.get(size, 0.0)

    def _try_sizings(self) -> None:
        """Each trial that wins is the basis for the next, and the first that loses is the last."""
        for _ in range(_MOST_TRIALS):
            predicted, sizings, basis = max(map(self._proposal, self._bases), key=lambda e: e[0])
            if predicted <= self._best.measured * WORTH_A_CHANGE:
                return
            actors, draft = basis.costs.count_actors(sizings), self._best.draft
            draft = draft if basis.size == self._size else draft.with_batch_size(basis.size)
            draft = draft.with_sizings(sizings, actors, self._resources)
            change = f"{_in_words(sizings)}, in batches of {basis.size}"
            if not self._try(draft, basis.size, change, predicted, actors):
                return

    def _proposal(self, basis: _Basis) -> tuple[float, dict[str, Sizing], _Basis]:
        """The best sizings that there is time to start, after their predicted rate."""
        costs, for_a_start = basis.costs, (self._left - self._trial_seconds) * _SHARE_FOR_A_START
        most_actors = int(for_a_start / self._start_seconds(1) * costs.cores)
        sizings = costs.best(most_actors, basis.memory * _SHARE_OF_MEMORY)
        return basis.rate * costs.seconds(basis.sizings) / costs.seconds(sizings), sizings, basis

    def _try(self, draft: Draft, size: int, change: str, predicted: float, actors: int) -> bool:
        """Whether it is the new best."""
        if self._start_seconds(actors) + self._trial_seconds > self._left:
            raise _OutOfTime
        try:
            with self._started(draft) as pipeline, _closing_after(pipeline, self._left):
                if not self._answers.are_given_by(pipeline, size):
                    self._tell(f"{change}: the answers differ")
                    return False
                self._rate(pipeline, size, predicted, 0.5)  # every replica warms up
                rate = self._rate(pipeline, size, predicted, 2.5)
                self._tell(f"{change}: {rate:,.1f} rows/s, where {predicted:,.1f} were predicted")
                if rate <= self._best.measured * WORTH_A_CHANGE:
                    return False
                self._best = Outcome(draft, self._best.before, predicted, rate, self._error(size))
                self._size = size
                self._study(pipeline)
                return True
        except HeteroError as error:
            self._tell(f"{change}: {error}")
            return False

    def _started(self, draft: Draft) -> Pipeline:
        began = time.monotonic()
        pipeline = self._start(draft.spec)
        self._last_start = time.monotonic() - began, len(pipeline.workers())
        return pipeline

    def _start_seconds(self, actors: int) -> float:
        """Each actor takes a core while it imports torch."""
        (seconds, started), cores = self._last_start, self._bases[0].costs.cores
        return seconds * max(actors / cores, 1) / max(started / cores, 1)

    @property
    def _trial_seconds(self) -> float:
        return 3 * max(self._seconds, max(self._workload.rows, self._size) / self._best.measured)

    def _rate(self, pipeline: Pipeline, size: int, expected: float, length: float = 1.0) -> float:
        return self._workload.measure_rate(pipeline, size, length * self._seconds, expected)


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


def _devices_of(spec: PipelineSpec) -> list[str]:
    return [module.device for module in spec.modules]


def _in_words(sizings: dict[str, Sizing]) -> str:
    return ", ".join(
        f"'{name}' ×{replicas}" + (f" with {threads} thread" if threads else "")
        for name, (replicas, threads) in sizings.items()
    )
