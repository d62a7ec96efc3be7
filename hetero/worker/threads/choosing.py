"""Chooses how many threads torch computes a worker's next task with.

An idle OpenMP thread spins before it sleeps, so more threads than cores cost far more than they
bring. For inference, the workers on a machine divide its cores by the work that each has lately
done. In training the number follows from the plan alone, since a sum's last bits depend on it.
"""

import ctypes
import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

import torch

from hetero.worker.threads.cores import ThreadPlan
from hetero.worker.threads.load_table import Load, LoadTable

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_MEMORY_SECONDS = 0.3  # over which the load is averaged
_REVIEW_SECONDS = 0.02  # between measurements, and between looks at the other workers
_IDLE_SECONDS = 1.0  # after which a worker's load no longer counts
_ROUNDING = 0.25  # a share this close to a further whole core gets it
_HYSTERESIS = 0.1  # changing the number empties torch's caches

_pause_openmp = getattr(ctypes.PyDLL(None), "omp_pause_resource_all", None)  # torch has loaded it
_PAUSE_SOFTLY = 1


def stop_idle_threads() -> None:
    """End the spinning of this thread's OpenMP helpers. Its next parallel operator starts them."""
    if _pause_openmp is not None:
        _pause_openmp(_PAUSE_SOFTLY)


def fair_share(cores: int, busy: float, others: Sequence[Load], team: int = 0) -> float:
    """The cores that workers with fixed threads leave, divided in proportion to load."""
    if team:  # whichever of them computes has the share of all
        busy += sum(other.busy for other in others if other.team == team)
        others = [other for other in others if other.team != team]
    free = cores - sum(other.busy * other.threads for other in others)
    total = busy + sum(other.busy for other in others if not other.threads)
    return free * busy / total if total else free


class _Busyness:
    """The share of the time for which a thread or a process has lately been on a core."""

    def __init__(self, cpu_clock: Callable[[], float]) -> None:
        self._cpu_clock = cpu_clock
        self.share = 0.0
        self._measured = math.inf
        self._cpu_seconds = 0.0

    def start(self, now: float) -> None:
        """Only the first call counts. What came before it was start-up, which is no load."""
        if self._measured == math.inf:
            self._measured, self._cpu_seconds = now, self._cpu_clock()

    def update(self, now: float) -> bool:
        """False if it is too early to tell."""
        if (elapsed := now - self._measured) < _REVIEW_SECONDS:
            return False
        before, self._cpu_seconds = self._cpu_seconds, self._cpu_clock()
        share = min((self._cpu_seconds - before) / elapsed, 1.0)
        self.share += (share - self.share) * -math.expm1(-elapsed / _MEMORY_SECONDS)
        self._measured = now
        return True


class Threads:
    """For the compute thread."""

    def __init__(self, plan: ThreadPlan, cores: int, table: LoadTable, is_on_gpu: bool) -> None:
        self._plan = plan
        self._planned = self._fixed = self._share = plan.fixed(cores)
        self._cores = cores
        self._table = table
        self._is_on_gpu = is_on_gpu
        self._is_always_fixed = self._is_fixed = plan.is_declared or is_on_gpu
        self._busy = _Busyness(time.thread_time)
        self._task_seconds = 0.0
        self._next_review = 0.0
        self.team = 0

    def note_host_parts(self) -> None:
        """A GPU worker that has some needs cores as a CPU worker does."""
        self._is_on_gpu, self._is_always_fixed = False, self._plan.is_declared

    def choose(self, is_inference: bool, at_once: int = 0) -> None:
        """Call it before a task computes.

        In a step of one micro-batch, `at_once` is how many of this node's workers compute now.
        """
        shares_node = at_once and not self._is_always_fixed
        self._fixed = self._plan.among(self._cores, at_once) if shares_node else self._planned
        self._is_fixed = self._is_always_fixed or not is_inference
        if (now := time.monotonic()) >= self._next_review:
            self._review(now)
        count = self._fixed if self._is_fixed else self._share
        if count != torch.get_num_threads():
            torch.set_num_threads(count)

    def note_task(self, started: float, ended: float) -> None:
        if self._busy.update(ended):
            self._task_seconds = ended - started
            self._publish(ended)

    def _review(self, now: float) -> None:
        self._next_review = now + _REVIEW_SECONDS
        self._busy.start(now)
        self._publish(now)
        if self._busy.share and not self._is_fixed:
            others = self._table.others(now)
            share = fair_share(self._cores, self._busy.share, others, self.team) + _ROUNDING
            if not self._share - _HYSTERESIS <= share < self._share + 1:
                self._share = max(1, int(share))

    def _publish(self, now: float) -> None:
        """A GPU worker keeps one core busy, whatever its threads."""
        threads = 1 if self._is_on_gpu else self._fixed * self._is_fixed
        expires = now + _IDLE_SECONDS + 2 * self._task_seconds
        self._table.publish(Load(self._busy.share, threads, expires, self.team))


def counted_as_load(items: Iterable[Item]) -> Iterator[Item]:
    """The same items. Meanwhile, workers leave this process as much of a core as it uses."""
    busy = _Busyness(time.process_time)
    with ExitStack() as stack:
        table = None
        with suppress(OSError):  # workers then keep to fixed threads, and say so
            table = stack.enter_context(closing(LoadTable())) if sys.platform == "linux" else None
        for item in items:
            busy.start(now := time.monotonic())
            if table and busy.update(now):
                table.publish(Load(busy.share, 1, now + _IDLE_SECONDS))
            yield item


def adaptive_threads(plan: ThreadPlan, cores: int, is_on_gpu: bool) -> Threads | None:
    """None if workers cannot see each other's load here, and so keep to their fixed threads."""
    try:
        return Threads(plan, cores, LoadTable(), is_on_gpu) if sys.platform == "linux" else None
    except OSError as error:
        logger.warning("this worker keeps to %d thread(s), since %s", plan.fixed(cores), error)
        return None
