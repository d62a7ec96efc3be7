"""The messages of a training step's forward and backward."""

import time
from collections.abc import Iterator, Mapping

from hetero.pipeline.rows.micro_batches import MicroBatch
from hetero.runtime.runs import (
    Deadline,
    Outgoing,
    Route,
    Run,
    forward_messages,
    outputs_of,
    payloads_for,
)
from hetero.scheduler import Plan
from hetero.scheduler.plan import CALLER
from hetero.spec import PipelineSpec
from hetero.transport.messages import MEASURED, RunMeta
from hetero.worker.stages.wiring import StageWiring, wire


class StepRun(Run):
    """Every micro-batch, forward and backward. They are dealt out to the replicas in rotation."""

    def __init__(
        self,
        caller: StageWiring,
        deadline: Deadline,
        plan: Plan,
        loss: Mapping[str, float],
        cut: list[MicroBatch],
        steps_before: int,
        random_seeds: list[int],
        settings: bytes,
        loss_scale: float,
        measuring: Mapping[int, str],
    ) -> None:
        """The workers that are `measuring`, each by its first stage, send their `squares`."""
        super().__init__(caller, deadline)
        self.started = time.perf_counter()
        replicas = {worker.name: len(worker.replicas) for worker in plan.workers}
        # Every micro-batch's losses, and from each replica that was sent any, its last backward.
        self.awaited = len(cut) * len(caller.incoming)
        for edge in caller.outgoing:
            self.awaited += min(replicas[plan.stages[edge.target].worker], len(cut))
        self.awaited += len(measuring)
        self.squares: dict[str, float] = {}
        self._measuring = measuring
        self._cut = cut
        self._metas = [
            RunMeta(
                run=-1,
                wanted=part.scalars,
                route=tuple([number % count for count in replicas.values()]),
                differentiable=True,
                randomness=random_seeds[number],
                seeds=part.seeds(loss),
                trains=True,
                micro_batch=number,
                micro_batches=len(cut),
                share=part.share,
                settings=settings,
                steps_before=steps_before,
                first_row=part.first_row,
                loss_scale=loss_scale,
                measures=bool(measuring),
            )
            for number, part in enumerate(cut)
        ]

    def begin(self, new_id: int, route: Route) -> Iterator[Outgoing]:
        self.id = new_id
        return self._messages()

    def finish(self) -> dict[str, float]:
        """Each term of the loss, for the whole batch."""
        for stage, worker in self._measuring.items():
            self.squares[worker] = self.gradients[MEASURED, stage].unpack()
        terms = dict.fromkeys(self._cut[0].terms, 0.0)
        for number, part in enumerate(self._cut):
            scalars = outputs_of(self.caller, self._metas[number].wanted, self.values, number)
            for term, share in part.terms_from(scalars).items():
                terms[term] += share
        return terms

    def _messages(self) -> Iterator[Outgoing]:
        for meta, part in zip(self._metas, self._cut, strict=True):
            meta.run = self.id
            yield from forward_messages(meta, payloads_for(self.caller, part.inputs))


def measuring_workers(spec: PipelineSpec, plan: Plan, wanted: tuple[str, ...]) -> dict[int, str]:
    """All in a run, by their first stages; or none, if some cannot tell when a gradient is whole.

    Replicas must first sum their gradients, and the parts of a `device_map` have no stage.
    """
    if any(len(worker.replicas) > 1 or worker.part_of for worker in plan.workers):
        return {}
    firsts: dict[str, int] = {}
    for stage in sorted(wire(spec, plan, wanted).keys() - {CALLER}):
        firsts.setdefault(plan.stages[stage].worker, stage)
    return {stage: worker for worker, stage in firsts.items()}
