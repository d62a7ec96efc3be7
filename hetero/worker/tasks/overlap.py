"""The tasks of a stage that calls other workers: one after another, or overlapping if asked.

Under `overlap: true`, the next batch may start while one waits for a part of its model. Each weight
still gets its gradients in the order in which the backwards began, so that a step can be replayed.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from hetero.transport.messages import RunMeta
from hetero.worker.tasks.coroutines import Coroutine
from hetero.worker.tasks.schedule import Direction

WeightUses = Counter[int]
"""How many gradients one batch has yet to give each weight, by the weight's id."""


@dataclass(eq=False)
class OverlappingTask:
    meta: RunMeta
    stage: int
    direction: Direction
    most_at_once: int  # of its stage and direction; 1 keeps all other tasks waiting
    uses: WeightUses
    prepare: Callable[[], None]  # sets what other tasks may have changed, such as `training`
    coroutine: Coroutine

    @property
    def overlaps(self) -> bool:
        return self.most_at_once > 1

    @property
    def kind(self) -> tuple[int, Direction, bool]:
        return self.stage, self.direction, self.meta.randomness is None


class Overlap:
    def __init__(self) -> None:
        self.current: OverlappingTask | None = None
        self._tasks: list[OverlappingTask] = []  # oldest first

    def add(self, task: OverlappingTask) -> None:
        self._tasks.append(task)

    def next_ready(self) -> OverlappingTask | None:
        if not self._tasks:
            return None
        ahead: Counter[object] = Counter()
        for task in self._tasks:
            if ahead and not task.overlaps:
                break
            if ahead[task.kind] < task.most_at_once and task.coroutine.may_go_on():
                return task
            if not task.overlaps:
                break
            ahead[task.kind] += 1
        return None

    def resume(self, task: OverlappingTask) -> None:
        self._enter(task, task.coroutine.resume)

    def cancel(self, run: int) -> None:
        for task in [task for task in self._tasks if task.meta.run == run]:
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

    def await_earlier_gradients(self, weights: Iterable[Tensor]) -> None:
        """Call it just before adding to these weights' gradients."""
        task, ids = self.current, list(map(id, weights))
        if task is None or task.direction == "forward":
            return
        earlier = [
            other for other in self._tasks[: self._tasks.index(task)] if other.kind == task.kind
        ]

        def is_next() -> bool:
            unfinished = (other.uses for other in earlier if not other.coroutine.is_done)
            return not any(uses[id] > 0 for uses in unfinished for id in ids)

        if not is_next():
            self.wait_until(is_next)
        task.uses.subtract(ids)

    def _enter(self, task: OverlappingTask, switch: Callable[[], None]) -> None:
        self.current = task
        try:
            switch()
        finally:
            self.current = None
            if task.coroutine.is_done:
                self._tasks.remove(task)
