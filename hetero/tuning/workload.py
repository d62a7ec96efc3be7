"""The same rows for every measurement, so that rates can be compared, and the ways to run them."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache

from hetero.data.batches import Batch, join_rows, size_in_bytes
from hetero.pipeline.pipeline import Pipeline
from hetero.tuning.sample import Sample

_MOST_ANSWER_BYTES = 128 << 20
_BATCHES_FOR_A_REPLICA = 6  # or starting and ending would be much of what is timed


class Workload:
    """`rows` make one pass, and no batch may have more than `most_rows`.

    `size` is the batch size that was asked for, or less if there was no time for a whole batch.
    `rate` is a first guess at the rows a second.
    """

    def __init__(
        self, pipeline: Pipeline, sample: Sample, size: int, seconds: float, most_seconds: float
    ) -> None:
        """A pass takes up to `seconds`, or up to `most_seconds` if it then has two batches."""
        self.rows = sample.fixed_size or min(size, 2)  # a lone row trips many a `squeeze()`
        self._batches = lru_cache(4)(sample.batches)
        self.answers(pipeline, self.rows)  # the first call pays for lazy set-up
        while True:
            self.size, started = min(size, self.rows), time.perf_counter()
            answers = self.answers(pipeline, self.size)
            self.rate = self.rows / (time.perf_counter() - started)
            fitting = _MOST_ANSWER_BYTES * self.rows // max(size_in_bytes(answers), 1)
            self.most_rows = max(min(sample.most_rows, fitting), self.rows)
            in_time = max(seconds * self.rate, min(most_seconds * self.rate, 2 * size))
            rows = min(self.rows * (4 if in_time >= 4 * self.rows else 2), self.most_rows)
            rows = rows // size * size or rows
            if not self.rows < rows <= in_time:
                break
            self.rows = rows

    def copies(self, size: int) -> int:
        """How often a pass has each row, since a batch may be larger than all of them."""
        return max(size // self.rows, 1)

    def batches(self, size: int) -> list[Batch]:
        batches = self._batches(min(size, self.rows), self.rows)
        return batches if self.copies(size) == 1 else [join_rows(batches * self.copies(size))]

    def answers(self, pipeline: Pipeline, size: int) -> list[Batch]:
        return list(pipeline.map(self.batches(size)))

    def least_rows(self, pipeline: Pipeline, size: int) -> int:
        """That `measure_rate` runs, however short its time."""
        replicas = max(len(worker.replicas) for worker in pipeline.plan.workers)
        wanted = _BATCHES_FOR_A_REPLICA * replicas * size if replicas > 1 else 1
        rows = self.rows * self.copies(size)
        return -(-wanted // rows) * rows

    def measure_rate(self, pipeline: Pipeline, size: int, seconds: float, expected: float) -> float:
        """Rows a second over whole passes with every worker busy, for about so long."""
        batches, least = self.batches(size), self.least_rows(pipeline, size)
        rows, fed, started = self.rows * self.copies(size), 0, time.perf_counter()

        def feed() -> Iterator[Batch]:
            """`map` reads ahead, so the clock alone would let a slow pipeline run on too long."""
            nonlocal fed
            while fed < least or (
                fed + rows / 2 < seconds * expected and time.perf_counter() < started + seconds
            ):
                fed += rows
                yield from batches

        deque(pipeline.map(feed()), maxlen=0)
        taken = time.perf_counter() - started
        if taken < seconds / 2 and fed / taken > 1.5 * expected:
            return self.measure_rate(pipeline, size, seconds, fed / taken)
        return fed / taken

    def run_one_by_one(self, run: Callable[[Batch], object], size: int, seconds: float) -> int:
        """Whole passes, one batch at a time, so that no worker slows another. Gives the batches."""
        batches, started = self.batches(size), time.perf_counter()
        passes, taken = 0, 0.0
        while not passes or taken + taken / passes / 2 < seconds:
            for batch in batches:
                run(batch)
            passes, taken = passes + 1, time.perf_counter() - started
        return passes * len(batches)
