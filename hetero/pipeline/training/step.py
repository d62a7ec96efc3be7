"""One training step across the workers: gather the gradients, check them, then commit."""

import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from hetero.errors import ModuleError
from hetero.modules import Blueprint
from hetero.pipeline.training.micro_batches import BatchSplitter, MicroBatch, own_losses
from hetero.pipeline.training.replicas import Replicas
from hetero.runtime.driver import Driver
from hetero.runtime.runs import (
    Deadline,
    Outgoing,
    Route,
    Run,
    forward_messages,
    outputs_of,
    payloads_for,
)
from hetero.runtime.waiting import Waiter
from hetero.transport.messages import RunMeta
from hetero.worker.stages.wiring import StageWiring
from hetero.worker.state.module_state import ModuleState
from hetero.worker.threads.choosing import stop_idle_threads
from hetero.worker.training.step import TrainingStep


def randomness(*numbers: int) -> int:
    """A seed that depends on these numbers alone, so that a replayed step repeats its dropout."""
    return zlib.crc32(repr(numbers).encode())


class StepRun(Run):
    """Every micro-batch, forward and backward. The stages pace them; replicas take them in turn."""

    def __init__(
        self,
        caller: StageWiring,
        deadline: Deadline,
        wanted: tuple[str, ...],
        cut: list[MicroBatch],
        meta_for: Callable[[int, int], RunMeta],
        replicas_by_stage: Sequence[int],
    ) -> None:
        super().__init__(caller, deadline)
        # Every micro-batch's losses, and from each replica that was sent any, its last backward.
        self.awaited = len(cut) * len(caller.incoming)
        self.awaited += sum(min(replicas_by_stage[e.target], len(cut)) for e in caller.outgoing)
        self._wanted, self._cut, self._meta_for = wanted, cut, meta_for

    def begin(self, new_id: int, route: Route) -> Iterator[Outgoing]:
        self.id = new_id
        return (
            message
            for number, each in enumerate(self._cut)
            for message in forward_messages(
                self._meta_for(new_id, number), payloads_for(self.caller, each.inputs)
            )
        )

    def finish(self) -> dict[str, float]:
        """Each term of the loss, for the whole batch."""
        terms = dict.fromkeys(self._cut[0].terms, 0.0)
        for number, each in enumerate(self._cut):
            scalars = outputs_of(self.caller, self._wanted, self.values, number)
            for term, share in each.terms_from(scalars).items():
                terms[term] += share
        return terms


@dataclass(frozen=True)
class StepGradients:
    """A step whose gradients lie ready in the workers."""

    loss: float
    terms: dict[str, float]
    gradient_norm: float


Gather = Callable[[], StepGradients]
"""Waits for a step. It raises if the step cannot be used; `abandon` then takes its traces away."""


class Trainer:
    """Its methods are for the holder of a turn and a pause."""

    def __init__(
        self,
        driver: Driver,
        blueprint: Blueprint,
        caller_for: Callable[[tuple[str, ...]], StageWiring],
    ) -> None:
        self.spec = blueprint.spec
        self.splitter = BatchSplitter(self.spec, blueprint, own_losses(self.spec, driver))
        self.caller_for = caller_for
        self._driver = driver
        self.replicas = Replicas(driver)
        self._replica_counts = [len(group) for group in driver.replicas]
        replicas = {worker.name: len(worker.replicas) for worker in driver.plan.workers}
        self._replicas_by_stage = [replicas[stage.worker] for stage in driver.plan.stages]
        self._with_own_code = list(chain(*self.replicas.with_own_code))
        self._stateful = list(
            dict.fromkeys(chain(*self.replicas.trainable, *self.replicas.buffered))
        )

    def start(
        self, cut: list[MicroBatch], step: int, settings: bytes, deadline: Deadline
    ) -> Gather:
        run = self._run_for(cut, step, settings, deadline)
        return partial(self._gather, run, step, self._driver.start(run, is_exclusive=True))

    def _gather(self, run: StepRun, step: int, waiter: Waiter[dict[str, float]]) -> StepGradients:
        started = time.perf_counter()
        if self._driver.workers.is_near:
            stop_idle_threads()  # after this process's own operators they would spin for 20 ms
        terms = waiter.wait()
        loss = sum(weight * terms[term] for term, weight in self.spec.loss.items())
        if not math.isfinite(loss):
            culprit = next((term for term in terms if not math.isfinite(terms[term])), "loss")
            raise ModuleError(
                f"the loss is not finite ('{culprit}' is {terms.get(culprit, loss)}), so no weight "
                "was changed; check the batch and the learning rate",
                field=f"loss.{culprit}",
            )
        for group in self.replicas.trainable:
            if len(group) > 1:  # some replicas may have had no rows
                self._driver.call_each(group, TrainingStep.begin, run.id, step)
        self.replicas.sum_gradients()
        firsts = [group[0] for group in self.replicas.trainable]
        squares = self._driver.call_each(firsts, TrainingStep.measure, run.id, step)
        for address, square in zip(firsts, squares, strict=True):
            if not math.isfinite(square):
                raise ModuleError(
                    f"a gradient on worker '{address}' is not finite, so no weight was changed; "
                    "check the batch and the learning rate"
                )
        self._driver.workers.transport.meter.note("gradients", started, run=run.id)
        return StepGradients(loss, terms, math.sqrt(sum(squares)))

    def commit(self, gathered: StepGradients) -> None:
        started = time.perf_counter()
        limit = self.spec.optimizer and self.spec.optimizer.clip_norm
        scale = min(1.0, limit / (gathered.gradient_norm + 1e-6)) if limit else 1.0  # as torch does
        self.replicas.share_written_weights()
        self._driver.call_each(self._stateful, TrainingStep.commit, scale)
        self.replicas.share_buffers()
        self._driver.workers.transport.meter.note("update", started)

    def abandon(self) -> bool:
        """False if the forward may have left traces that only the history can take away."""
        is_clean = all(self._driver.call_each(self._stateful, TrainingStep.abandon))
        changes = self._driver.call_each(self._with_own_code, ModuleState.has_changed)
        return is_clean and not any(changes)

    def _run_for(
        self, cut: list[MicroBatch], step: int, settings: bytes, deadline: Deadline
    ) -> StepRun:
        wanted = tuple(dict.fromkeys(name for parts in cut[0].terms.values() for name in parts))

        def meta_for(run: int, number: int) -> RunMeta:
            return RunMeta(
                run,
                wanted,
                route=tuple(number % count for count in self._replica_counts),
                differentiable=True,
                randomness=randomness(self.spec.seed, step, number),
                seeds=cut[number].seeds(self.spec.loss),
                trains=True,
                micro_batch=number,
                micro_batches=len(cut),
                share=cut[number].share,
                settings=settings,
                steps_before=step,
                first_row=cut[number].first_row,
            )

        caller = self.caller_for(wanted)
        return StepRun(caller, deadline, wanted, cut, meta_for, self._replicas_by_stage)
