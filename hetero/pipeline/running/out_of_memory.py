"""When a GPU runs out of memory: the same work in smaller parts, if that gives the same answer."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hetero.data.batches import Batch, count_rows, join_results, take_rows
from hetero.errors import GpuMemoryError, HeteroError, InputError
from hetero.pipeline.rows import RowSafety
from hetero.pipeline.running.requests import Requests
from hetero.runtime.driver import Driver
from hetero.runtime.runs import Deadline, ForwardRun
from hetero.spec import ModuleSpec, PipelineSpec

logger = logging.getLogger(__name__)

Step = Callable[[int, str | None], dict[str, Any]]
"""Trains in this many micro-batches, and adds the note to its result."""


class SmallerBatches:
    """A user's class gets parts of a batch only if `batching` or `micro_batches` asks for that."""

    def __init__(
        self, spec: PipelineSpec, driver: Driver, requests: Requests, rows: RowSafety
    ) -> None:
        self._spec = spec
        self._driver = driver
        self._requests = requests
        self._rows = rows
        self._has_warned = False

    def allow_for(self, run: ForwardRun, inputs: Batch) -> None:
        """For an inference in eval mode that keeps no graph."""
        run.in_parts = partial(self._infer, inputs, run.meta.wanted, run.deadline)

    def train(self, batch: Batch, asked: int, step: Step, deadline: Deadline) -> dict[str, Any]:
        """In the micro-batches asked for, or else in twice as many, and so on."""
        try:
            with self._rows.cutting(batch, asked, deadline) as why_whole:
                return step(1 if why_whole else asked, why_whole)
        except GpuMemoryError as shortage:
            if shortage.field == "optimizer":  # its state is as large for any batch
                raise
            error = shortage.again()
        count, rows = asked, _rows_of(batch)
        if asked == 1 and rows > 1 and (own := self._spec.unbatched_class(self._spec.loss)):
            raise _with_rows(error, rows, _unless_mixing(own, "ask for micro-batches"))
        while count < rows:
            count = min(2 * count, rows)
            note = f"the GPU ran out of memory, so the step took {count} micro-batches"
            try:
                with self._rows.cutting(batch, count, deadline) as why_whole:
                    if why_whole is None:
                        return step(count, note)
            except GpuMemoryError as shortage:
                error = shortage.again()
        raise _with_rows(error, rows)

    def _infer(
        self, inputs: Batch, wanted: tuple[str, ...], deadline: Deadline, error: HeteroError
    ) -> Batch:
        size = rows = _rows_of(inputs)
        if rows > 1 and (own := self._spec.unbatched_class(wanted)):
            raise _with_rows(error, rows, _unless_mixing(own, "add `batching` to the spec"))
        verdict = self._rows.of_joining(wanted, inputs) if rows > 1 else None
        while verdict is not None and size > 1 and not verdict.mixing:
            size = -(-size // 2)
            parts = [take_rows(inputs, slice(at, at + size)) for at in range(0, rows, size)]
            run_all = partial(self._run_each, parts, wanted, deadline)
            try:
                answers = self._driver.supervisor.in_turn(run_all, deadline)
                if verdict.needs_trial(inputs):
                    self._rows.try_joining(verdict, parts, max(size // 2, 2))
            except GpuMemoryError as shortage:
                error = shortage.again()
                continue
            if not verdict.mixing and (joined := _joined(answers)) is not None:
                self._warn(rows, size)
                return joined
            break
        raise _with_rows(error, rows)

    def _run_each(
        self, parts: Sequence[Batch], wanted: tuple[str, ...], deadline: Deadline
    ) -> list[Batch]:
        """Alone, so that all parts see the same weights, and have the memory to themselves."""
        with self._driver.dispatcher.paused(deadline):
            runs = [self._requests.inference(part, wanted, deadline) for part in parts]
            for run in runs:
                run.is_retried = False  # the turn is repeated instead
            return [self._driver.start(run, is_exclusive=True).wait() for run in runs]

    def _warn(self, rows: int, size: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "pipeline '%s': a GPU ran out of memory on %d rows, so they ran %d at a time",
                *(self._spec.name, rows, size),
            )


def _rows_of(batch: Batch) -> int:
    """1 for a batch that cannot be cut."""
    try:
        return count_rows(batch)
    except InputError:
        return 1


def _with_rows(error: HeteroError, rows: int, advice: str = "") -> GpuMemoryError:
    return GpuMemoryError(f"on a batch of {rows:,} row(s), {error}{advice}", error.field)


def _unless_mixing(module: ModuleSpec, fix: str) -> str:
    return f" (or, if module '{module.name}' treats each row by itself, {fix})"


def _joined(answers: Sequence[Batch]) -> Batch | None:
    """None if the parts differ in more than their number of rows."""
    try:
        return join_results(answers)
    except ValueError:
        return None
