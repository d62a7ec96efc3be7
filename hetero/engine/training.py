"""One training step across the workers: gather the gradients, check them, then commit."""

import math
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

import torch

from hetero.actors.wiring import Junction
from hetero.engine.micro_batches import Cutter, MicroBatch
from hetero.engine.runs import (
    Deadline,
    Outgoing,
    Route,
    Run,
    forward_messages,
    outputs_of,
    parcels_for,
)
from hetero.engine.supervisor import Supervisor
from hetero.engine.waiting import Waiter
from hetero.errors import ModuleError
from hetero.wire.messages import Ticket


def randomness(*numbers: int) -> int:
    """A seed that depends on these numbers alone, so that a replayed step repeats its dropout."""
    return zlib.crc32(repr(numbers).encode())


class StepRun(Run):
    """Every micro-batch, forward and backward. The stages pace them; replicas take them in turn."""

    def __init__(
        self,
        caller: Junction,
        deadline: Deadline,
        wanted: tuple[str, ...],
        cut: list[MicroBatch],
        ticket_for: Callable[[int, int], Ticket],
        replicas_by_stage: Sequence[int],
    ) -> None:
        super().__init__(caller, deadline)
        # Every micro-batch's losses, and from each replica that was sent any, its last backward.
        self.awaited = len(cut) * len(caller.incoming)
        self.awaited += sum(min(replicas_by_stage[e.target], len(cut)) for e in caller.outgoing)
        self._wanted, self._cut, self._ticket_for = wanted, cut, ticket_for

    def begin(self, new_id: int, route: Route) -> Iterator[Outgoing]:
        self.id = new_id
        return (
            message
            for number, each in enumerate(self._cut)
            for message in forward_messages(
                self._ticket_for(new_id, number), parcels_for(self.caller, each.inputs)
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
class Gathered:
    """A step whose gradients lie ready in the workers."""

    loss: float
    terms: dict[str, float]
    gradient_norm: float


class Trainer:
    """Its methods are for the holder of a turn and a pause."""

    def __init__(
        self,
        supervisor: Supervisor,
        cutter: Cutter,
        caller_for: Callable[[tuple[str, ...]], Junction],
    ) -> None:
        self._spec = supervisor.spec
        self._crew = supervisor.crew
        self._dispatcher = supervisor.dispatcher
        self._caller_for = caller_for
        self.cutter = cutter
        groups = [[each.address for each in worker.replicas] for worker in supervisor.plan.workers]
        counts = self._crew.call_each([group[0] for group in groups], "weights.count")
        self._replica_counts = [len(group) for group in groups]
        replicas = {worker.name: len(worker.replicas) for worker in supervisor.plan.workers}
        self._replicas_by_stage = [replicas[stage.worker] for stage in supervisor.plan.stages]
        # The addresses of each worker that has any of these.
        self.trainable = [group for group, count in zip(groups, counts, strict=True) if count[0]]
        self.buffered = [group for group, count in zip(groups, counts, strict=True) if count[1]]
        self._stateful = list(dict.fromkeys(chain(*self.trainable, *self.buffered)))

    def start(self, cut: list[MicroBatch], step: int, deadline: Deadline) -> Waiter:
        waiter = Waiter(self._dispatcher, self._run_for(cut, step, deadline))
        self._dispatcher.submit_now(waiter.run, waiter.end)
        return waiter

    def gather(self, waiter: Waiter) -> Gathered:
        """Raises if the step cannot be used; `abandon` then takes its traces away."""
        started = time.perf_counter()
        terms, run = waiter.wait(), waiter.run
        loss = sum(weight * terms[term] for term, weight in self._spec.loss.items())
        if not math.isfinite(loss):
            culprit = next((term for term in terms if not math.isfinite(terms[term])), "loss")
            raise ModuleError(
                f"the loss is not finite ('{culprit}' is {terms.get(culprit, loss)}), so no weight "
                "was changed; check the batch and the learning rate",
                field=f"loss.{culprit}",
            )
        for group in self.trainable:
            if len(group) > 1:
                self._crew.call_each(group, "learner.begin", run.id)  # some may have had no rows
        self.sum_gradients()
        firsts = [group[0] for group in self.trainable]
        squares = self._crew.call_each(firsts, "learner.measure", run.id)
        for address, square in zip(firsts, squares, strict=True):
            if not math.isfinite(square):
                raise ModuleError(
                    f"a gradient on worker '{address}' is not finite, so no weight was changed; "
                    "check the batch and the learning rate"
                )
        self._crew.exchange.meter.note("gradients", started, run=run.id)
        return Gathered(loss, terms, math.sqrt(sum(squares)))

    def commit(self, gathered: Gathered) -> None:
        started = time.perf_counter()
        limit = self._spec.optimizer and self._spec.optimizer.clip_norm
        scale = min(1.0, limit / (gathered.gradient_norm + 1e-6)) if limit else 1.0  # as torch does
        self._crew.call_each(self._stateful, "learner.commit", scale)
        self.share_buffers()
        self._crew.exchange.meter.note("update", started)

    def abandon(self) -> None:
        self._crew.call_each(self._stateful, "learner.abandon")

    def sum_gradients(self) -> None:
        """Give every replica of a worker the sum of their gradients, added in replica order."""
        for group in self.trainable:
            if len(group) > 1:
                self._crew.call_each(group, "weights.set_gradients", self.gradients_of(group))

    def gradients_of(self, group: list[str]) -> dict[str, torch.Tensor | None]:
        return reduce(_add_gradients, self._crew.call_each(group, "weights.gradients"))

    def share_buffers(self) -> None:
        """Replicas take the first one's buffers, as in DistributedDataParallel."""
        for first, *others in self.buffered:
            if others:
                buffers = self._crew.call(first, "weights.buffers").result()
                self._crew.call_each(others, "weights.set_buffers", buffers)

    def _run_for(self, cut: list[MicroBatch], step: int, deadline: Deadline) -> StepRun:
        wanted = tuple(dict.fromkeys(name for parts in cut[0].terms.values() for name in parts))

        def ticket_for(run: int, number: int) -> Ticket:
            return Ticket(
                run,
                wanted,
                route=tuple(number % count for count in self._replica_counts),
                differentiable=True,
                randomness=randomness(self._spec.seed, step, number),
                seeds=cut[number].seeds(self._spec.loss),
                trains=True,
                micro_batch=number,
                micro_batches=len(cut),
                share=cut[number].share,
            )

        caller = self._caller_for(wanted)
        return StepRun(caller, deadline, wanted, cut, ticket_for, self._replicas_by_stage)


def _add_gradients(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    present = {name: [g for g in (first[name], second[name]) if g is not None] for name in first}
    return {name: reduce(torch.add, terms) if terms else None for name, terms in present.items()}
