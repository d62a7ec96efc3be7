"""Overlaps the batches of a stage that calls other workers, as far as that changes no result.

While one batch waits for a part of its model, the next may start. Two rules keep the answers those
of one batch after another: tasks that write to the model's attributes or buffers do not overlap
each other, and each weight gets its gradients in the order in which the backwards began.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from hetero.transport.messages import RunMeta
from hetero.worker.coroutines import Coroutine
from hetero.worker.schedule import Direction

WeightUses = Counter[int]
"""How many gradients one batch has yet to give each weight, by the weight's id."""


@dataclass(eq=False)
class OverlappingTask:
    meta: RunMeta
    stage: int
    direction: Direction
    most_at_once: int  # of its stage and direction
    uses: WeightUses
    prepare: Callable[[], None]  # sets what other tasks may have changed, such as `training`
    coroutine: Coroutine
    has_written: bool = False

    @property
    def kind(self) -> tuple[int, Direction, bool]:
        return self.stage, self.direction, self.meta.randomness is None


class Overlap:
    """Each of `watches` tells whether a model's state has changed since it was last asked."""

    def __init__(self) -> None:
        self.current: OverlappingTask | None = None
        self.watches: list[Callable[[], bool]] = []
        self._tasks: list[OverlappingTask] = []  # oldest first
        # Whether the latest task of each kind wrote. The first is taken to, and so runs alone.
        self._writes: defaultdict[object, bool] = defaultdict(lambda: True)
        self._writer: OverlappingTask | None = None
        self._unwatched: OverlappingTask | None = None  # it has run since the watches were asked

    def add(self, task: OverlappingTask) -> None:
        self._tasks.append(task)

    def next_ready(self) -> OverlappingTask | None:
        if not self._tasks:
            return None
        if len(self._tasks) > 1:
            self._watch()
        ahead: Counter[object] = Counter()
        for task in self._tasks:
            is_barred = self._writes[task.kind] and self._writer not in (None, task)
            if (
                ahead[task.kind] < task.most_at_once
                and not is_barred
                and task.coroutine.may_go_on()
            ):
                return task
            ahead[task.kind] += 1
        return None

    def resume(self, task: OverlappingTask) -> None:
        if self._writes[task.kind]:
            self._writer = task
        self._enter(task, task.coroutine.resume)

    def cancel(self, run: int) -> None:
        for task in [each for each in self._tasks if each.meta.run == run]:
            if task.coroutine.thread is None:
                self._tasks.remove(task)
            else:
                self._enter(task, task.coroutine.cancel)

    # For the task that runs.

    def wait_until(self, condition: Callable[[], bool]) -> None:
        task = self.current
        assert task is not None
        task.coroutine.wait_until(condition)
        task.prepare()

    def note_use(self, weights: Iterable[Tensor]) -> None:
        task = self.current
        if task is not None and task.direction == "forward" and task.meta.differentiable:
            task.uses.update(map(id, weights))

    def await_turn(self, weights: Iterable[Tensor]) -> None:
        """Call it just before adding to these weights' gradients."""
        task, ids = self.current, list(map(id, weights))
        if task is None or task.direction == "forward":
            return
        earlier = [
            each for each in self._tasks[: self._tasks.index(task)] if each.kind == task.kind
        ]

        def is_next() -> bool:
            unfinished = (each.uses for each in earlier if not each.coroutine.is_done)
            return self._writer is task or not any(
                uses[id] > 0 for uses in unfinished for id in ids
            )

        if not is_next():
            self.wait_until(is_next)
        task.uses.subtract(ids)

    def _enter(self, task: OverlappingTask, switch: Callable[[], None]) -> None:
        if self._unwatched is not task:
            self._watch()
        self.current = self._unwatched = task
        try:
            switch()
        finally:
            self.current = None
            if task.coroutine.is_done:
                self._finish(task)

    def _finish(self, task: OverlappingTask) -> None:
        self._watch()
        alike = (each for each in self._tasks if each.kind == task.kind)
        self._writes[task.kind] = any(each.has_written for each in alike)
        self._tasks.remove(task)
        if self._writer is task:
            self._writer = None

    def _watch(self) -> None:
        task, self._unwatched = self._unwatched, None
        if task is not None and any([watch() for watch in self.watches]):  # noqa: C419
            task.has_written = self._writes[task.kind] = True
            self._writer = self._writer or task
