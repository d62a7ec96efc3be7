"""The same rows for every measurement, so that rates can be compared, and the ways to run them."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from hetero.data.batches import Batch, size_in_bytes
from hetero.pipeline.pipeline import Pipeline
from hetero.tuning.sample import Sample

_MOST_ANSWER_BYTES = 128 << 20
_BATCHES_FOR_A_REPLICA = 3  # or starting and ending would be much of what is timed


class Timing(NamedTuple):
    batches: int
    rows: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


class Workload:
    """`rows` make one pass. `rate` is a first guess at the rows a second, of a warm pipeline."""

    def __init__(
        self, pipeline: Pipeline, sample: Sample, size: int, seconds: float, most_seconds: float
    ) -> None:
        """A pass takes up to `seconds`, or up to `most_seconds` if it then has two batches."""
        self.rows = sample.fixed_size or 1
        self._batches = lru_cache(4)(sample.batches)
        self.answers(pipeline, size)  # the first call pays for lazy set-up
        while True:
            started = time.perf_counter()
            answers = self.answers(pipeline, size)
            taken = time.perf_counter() - started
            self.rate = self.rows / taken
            allowed = most_seconds if self.rows < 2 * size else seconds
            growth = min(allowed / taken, _MOST_ANSWER_BYTES / max(size_in_bytes(answers), 1), 4)
            rows = min(self.rows * (4 if growth == 4 else 2), sample.most_rows)
            if self.rows < 2 * size and taken * rows / self.rows > seconds:
                rows = min(rows, 2 * size)
            rows = rows // size * size or rows
            if growth < 2 or rows <= self.rows:
                break
            self.rows = rows

    def batches(self, size: int) -> list[Batch]:
        return self._batches(size, self.rows)

    def answers(self, pipeline: Pipeline, size: int) -> list[Batch]:
        return list(pipeline.map(self.batches(size)))

    def overlapping(self, pipeline: Pipeline, size: int, seconds: float, rate: float) -> Timing:
        """Whole passes with every worker busy, for about so long. `rate` is what to expect."""
        batches, started = self.batches(size), time.perf_counter()
        replicas = max(len(worker.replicas) for worker in pipeline.plan.workers)
        least = -(-_BATCHES_FOR_A_REPLICA * replicas // len(batches)) if replicas > 1 else 1
        passes = 0

        def feed(most: int) -> Iterator[Batch]:
            """`map` reads ahead, so the clock alone would let a slow pipeline run on too long."""
            nonlocal passes
            while passes < least or (passes < most and time.perf_counter() < started + seconds):
                passes += 1
                yield from batches

        deque(pipeline.map(feed(round(seconds * rate / self.rows))), maxlen=0)
        timing = Timing(passes * len(batches), passes * self.rows, time.perf_counter() - started)
        if timing.seconds < seconds / 2 and timing.rate > 1.5 * rate:
            return self.overlapping(pipeline, size, seconds, timing.rate)
        return timing

    def in_turn(self, run: Callable[[Batch], object], size: int, seconds: float) -> Timing:
        """One batch at a time, so that no worker slows another. Whole passes, at least one."""
        batches, started = self.batches(size), time.perf_counter()
        passes, taken = 0, 0.0
        while not passes or taken + taken / passes / 2 < seconds:
            for batch in batches:
                run(batch)
            passes, taken = passes + 1, time.perf_counter() - started
        return Timing(passes * len(batches), passes * self.rows, taken)
