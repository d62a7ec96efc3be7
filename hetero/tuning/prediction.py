"""Proposes numbers of replicas and threads by predicting their rate, and a batch size. It is pure.

A batch takes the longest of three times: the caller's; the busiest worker's, shared among its
replicas; and all the processes' CPU time, shared among the cores.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

WORTH_A_CHANGE = 1.03  # a smaller gain could be noise, and is not worth another actor


class Seconds(NamedTuple):
    """Of one batch: by the clock, and of the CPU, summed over threads."""

    busy: float
    cpu: float


@dataclass(frozen=True)
class WorkerCost:
    alone: Seconds  # with one thread
    with_all: Seconds  # with a thread for each core
    most_replicas: int
    actors: int = 1  # for each replica: a table's shards, and a model's parts, are copied with it
    resident_bytes: int = 0


class Sizing(NamedTuple):
    """With no `threads`, a worker shares the cores by its load."""

    replicas: int = 1
    threads: int | None = None


@dataclass(frozen=True)
class Costs:
    workers: Mapping[str, WorkerCost]
    caller_seconds: float
    cores: int

    def seconds(self, sizings: Mapping[str, Sizing]) -> float:
        """From one batch's answer to the next."""
        spent = self._spent(sizings)
        cpu = self.caller_seconds + sum(seconds.cpu for seconds in spent.values())
        busiest = max(spent[name].busy / sizings[name].replicas for name in spent)
        return max(self.caller_seconds, busiest, cpu / self.cores)

    def count_actors(self, sizings: Mapping[str, Sizing]) -> int:
        return sum(sizings[name].replicas * self.workers[name].actors for name in sizings)

    def best(self, most_actors: int, most_bytes: float) -> dict[str, Sizing]:
        """Of those that are about as fast as any, the first: shared cores, and few replicas."""
        steps = [
            sizings
            for threads in (None, 1)
            for sizings in self._growing(threads, most_actors, most_bytes)
        ]
        least = min(map(self.seconds, steps))
        return next(step for step in steps if self.seconds(step) <= least * WORTH_A_CHANGE)

    def _growing(
        self, threads: int | None, most_actors: int, most_bytes: float
    ) -> Iterator[dict[str, Sizing]]:
        """From one replica each, by one more for whichever worker is then the busiest."""
        sizings = dict.fromkeys(self.workers, Sizing(1, threads))
        while True:
            yield sizings
            spent = self._spent(sizings)
            name = max(spent, key=lambda name: spent[name].busy / sizings[name].replicas)
            sizings = sizings | {name: Sizing(sizings[name].replicas + 1, threads)}
            held = sum(
                sizing.replicas * self.workers[worker].resident_bytes
                for worker, sizing in sizings.items()
            )
            if (
                sizings[name].replicas > self.workers[name].most_replicas
                or self.count_actors(sizings) > most_actors
                or held > most_bytes
            ):
                return

    def _spent(self, sizings: Mapping[str, Sizing]) -> dict[str, Seconds]:
        return {
            name: self._with_threads(worker, self._threads(name, sizings))
            for name, worker in self.workers.items()
        }

    def _threads(self, name: str, sizings: Mapping[str, Sizing]) -> int:
        """As `worker/threads/choosing.py` shares them out."""
        replicas, threads = sizings[name]
        if threads is None:
            total = sum(worker.alone.cpu for worker in self.workers.values()) or math.inf
            threads = int(self.cores * self.workers[name].alone.cpu / replicas / total + 0.25)
        return min(max(threads, 1), self.cores)

    def _with_threads(self, worker: WorkerCost, threads: int) -> Seconds:
        """By Amdahl's law, between the two numbers of threads that were measured."""
        if threads == 1:
            return worker.alone
        alone, with_all = worker.alone, worker.with_all
        saved = (alone.busy - with_all.busy) * (1 - 1 / threads) / (1 - 1 / self.cores)
        wasted = (with_all.cpu - alone.cpu) * (threads - 1) / (self.cores - 1)
        return Seconds(alone.busy - saved, alone.cpu + wasted)


def best_batch_size(
    start: int, rate: float, most: int, rate_at: Callable[[int], float | None]
) -> tuple[int, float]:
    """A size and its rate. It climbs by factors of four, and then of two, while the rate rises.

    `rate_at` gives None for a size that may not be used, or when the time is up.
    """
    rates: dict[int, float | None] = {start: rate}
    best = start
    for factor in (4, 2):
        for step in (factor, 1 / factor):
            while (size := min(max(int(best * step), 1), most)) not in rates:
                rates[size] = found = rate_at(size)
                if found is None or found < rate * WORTH_A_CHANGE:
                    break
                best, rate = size, found
    return best, rate
