"""The worker of a pipeline: it fires each stage when its inputs are in, and pushes results on."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from msgspec.structs import replace
from torch import nn

from hetero.actors.exchange import CALLER_ADDRESS
from hetero.actors.learner import Learner
from hetero.actors.progress import Progress
from hetero.actors.stage import Activations, Stage
from hetero.actors.weights import Weights
from hetero.actors.wiring import Addresses, wire
from hetero.actors.worker import Seat, Task, Worker
from hetero.errors import ConversionError, ModuleError, TooLargeError, summarize
from hetero.modules import build
from hetero.scheduler.plan import CALLER, Plan
from hetero.spec import PipelineSpec
from hetero.wire.messages import Backward, Forward, Header, Release, Ticket
from hetero.wire.values import Parcel

_REMEMBERED_RELEASES = 4096  # far more than the runs that the caller's window lets be under way


@dataclass(frozen=True)
class Assignment:
    """All that a pipeline's workers are told at their start."""

    spec: PipelineSpec
    plan: Plan
    factories: Mapping[str, Callable[..., nn.Module]]
    max_result_bytes: int | None = None

    def worker(self, name: str, seat: Seat) -> "PipelineWorker":
        return PipelineWorker(self, name, seat)


class PipelineWorker(Worker):
    def __init__(self, assignment: Assignment, name: str, seat: Seat) -> None:
        super().__init__(seat)
        plan = assignment.plan
        self._assignment = assignment
        self._planned = next(worker for worker in plan.workers if worker.name == name)
        self._replica = seat.replica
        self._addresses = Addresses(plan)
        self._depth = len({stage.depth for stage in plan.stages})
        self._runs: dict[int, dict[int, Progress]] = {}
        self._stirred: dict[Progress, None] = {}  # those that may have something to do
        self._released: dict[int, None] = {}  # the latest runs that must not go on
        self.build()

    def build(self) -> None:
        """Make the modules anew, with their initial weights."""
        spec, factories = self._assignment.spec, self._assignment.factories
        own = set(self._planned.modules)
        self.weights = Weights(
            {
                each.name: build(each, factories[each.name], seed=spec.seed, dtype=spec.dtype).to(
                    self.device
                )
                for each in spec.modules
                if each.name in own
            }
        )
        self.learner = Learner(self.weights, spec.optimizer)
        self._stages_for = lru_cache(maxsize=64)(self._wire_stages)

    def count_runs(self) -> int:
        """The runs for which anything is held here."""
        return len(self._runs)

    def accept(self, header: Header, parcel: Parcel) -> None:
        if isinstance(header, Forward):
            self._accept_values(header, parcel)
        elif isinstance(header, Backward):
            self._accept_gradients(header, parcel)
        elif isinstance(header, Release):
            self.forget(header.run)

    def forget(self, failed: int) -> None:
        for progress in self._runs.pop(failed, {}).values():
            self._stirred.pop(progress, None)
        self._released[failed] = None
        if len(self._released) > _REMEMBERED_RELEASES:
            del self._released[next(iter(self._released))]

    def has_tasks(self) -> bool:
        return bool(self._stirred)

    def next_task(self) -> Task | None:
        """Any backward, else the oldest forward."""
        oldest = None
        for progress in list(self._stirred):
            direction = progress.next_direction(self._depth)
            if direction == "backward":
                return progress.run, partial(self._backward, progress)
            if direction is None:
                del self._stirred[progress]
            elif oldest is None:
                oldest = progress
        return None if oldest is None else (oldest.run, partial(self._forward, oldest))

    def _accept_values(self, header: Forward, parcel: Parcel) -> None:
        ticket = header.ticket
        if ticket.run in self._released:
            return
        stage = self._stages_for(ticket.wanted)[header.target]
        replicas = len(self._planned.replicas)
        stages = self._runs.setdefault(ticket.run, {})
        progress = stages.get(header.target)
        if progress is None:
            turns = len(range(self._replica, ticket.micro_batches, replicas)) or 1
            progress = stages[header.target] = Progress(ticket.run, stage, turns)
        if progress.take_values(ticket.micro_batch // replicas, header, parcel):
            self._stirred[progress] = None

    def _accept_gradients(self, header: Backward, parcel: Parcel | None) -> None:
        progress = self._runs.get(header.run, {}).get(header.target)  # None if it was released
        turn = header.micro_batch // len(self._planned.replicas)
        if progress is not None and progress.take_gradients(turn, header, parcel):
            self._stirred[progress] = None

    def _forward(self, progress: Progress) -> None:
        stage, turn = progress.stage, progress.forwards_done
        ticket = progress.ready_forward.pop(turn)
        if ticket.trains:
            self.learner.begin(ticket.run)
        activations = self._fire(stage, ticket, progress.values.pop(turn))
        progress.forwards_done += 1
        if activations is not None:
            progress.held[turn] = activations
            self.exchange.meter.count_held(stage.index, len(progress.held))
            if ticket.seeds is not None and CALLER in activations.sent:
                reaches_weights = ticket.trains or ticket.is_dry
                header = Backward(
                    ticket.run, ticket.micro_batch, CALLER, stage.index, reaches_weights
                )
                self._accept_gradients(header, None)
        self._finish_if_done(progress)

    def _fire(
        self, stage: Stage, ticket: Ticket, arrivals: dict[int, Parcel]
    ) -> Activations | None:
        started = time.perf_counter()
        self.weights.set_training(ticket.randomness is not None)
        departures, activations = stage.forward(ticket, arrivals)
        if self.is_on_gpu:
            self._wait_for_gpu(stage)
        ended = time.perf_counter()
        if (limit := self._assignment.max_result_bytes) is not None:
            _check_size(stage, departures, limit)
        self._count(stage, "forward", ticket, started, ended)
        # Other workers first: the caller is only waiting.
        for target, parcel in reversed(departures.items()):
            self._push(stage, ticket, Forward(ticket, stage.index, target), parcel)
        return activations

    def _backward(self, progress: Progress) -> None:
        stage, turn = progress.stage, progress.backwards_done
        cause, arrivals = progress.ready_backward.pop(turn), progress.gradients.pop(turn)
        activations = progress.held[turn]
        ticket = activations.ticket
        is_last = ticket.trains and turn + 1 == progress.turns
        started = time.perf_counter()
        with self.learner.during_backward(is_last):
            departures = stage.backward(
                activations, arrivals, cause.reaches_weights, cause.keeps_graph
            )
        if self.is_on_gpu:
            self._wait_for_gpu(stage)
        self._count(stage, "backward", ticket, started, time.perf_counter())
        if ticket.trains and not is_last:
            departures.pop(CALLER, None)  # it takes no gradient, and awaits only the last
        for source, parcel in departures.items():
            self._push(stage, ticket, replace(cause, source=stage.index, target=source), parcel)
        if not cause.keeps_graph:
            del progress.held[turn]
            progress.backwards_done += 1
        self._finish_if_done(progress)

    def _count(
        self, stage: Stage, direction: str, ticket: Ticket, started: float, ended: float
    ) -> None:
        if not ticket.is_dry:
            self.exchange.meter.count_stage(
                stage.index, direction, ticket.run, ticket.micro_batch, started, ended
            )

    def _wait_for_gpu(self, stage: Stage) -> None:
        try:
            self.synchronize()
        except RuntimeError as error:
            raise ModuleError(f"{stage.names} failed on the GPU: {summarize(error)}") from error

    def _push(
        self, stage: Stage, ticket: Ticket, header: Forward | Backward, parcel: Parcel
    ) -> None:
        target = header.target
        if target == CALLER and ticket.trains:
            # It can do nothing until the step ends, and would take a core to read each. The
            # scalars are copied, since their graph would keep the micro-batch's inputs alive.
            parcel = Parcel(parcel.skeleton, [each.detach().clone() for each in parcel.tensors])
            self._runs[ticket.run][stage.index].for_caller.append((header, parcel))
            return
        address = self._address_of(target, ticket)
        if address == self.exchange.address:
            # No copy, and no trip off the device; but each stage has a graph of its own.
            tensors = [each.detach().requires_grad_(each.requires_grad) for each in parcel.tensors]
            self.accept(header, Parcel(parcel.skeleton, tensors))
            return
        try:
            self.exchange.send(address, header, parcel)
        except ConversionError as error:
            raise ModuleError(f"a result of {stage.names} cannot be sent: {error}") from error

    def _address_of(self, stage: int, ticket: Ticket) -> str:
        return CALLER_ADDRESS if stage == CALLER else self._addresses.of(stage, ticket.route)

    def _finish_if_done(self, progress: Progress) -> None:
        if progress.is_done:
            self._stirred.pop(progress, None)
            for message in progress.for_caller:
                self.exchange.send(CALLER_ADDRESS, *message)
            stages = self._runs[progress.run]
            del stages[progress.stage.index]
            if not stages:
                del self._runs[progress.run]

    def _wire_stages(self, wanted: tuple[str, ...]) -> dict[int, Stage]:
        spec, plan = self._assignment.spec, self._assignment.plan
        own = {stage.index for stage in plan.stages if stage.worker == self._planned.name}
        return {
            index: Stage(
                index,
                junction,
                self.weights.modules,
                self.device,
                getattr(torch, spec.dtype),
                shares_inputs=any(edge.source in own for edge in junction.incoming),
            )
            for index, junction in wire(spec, plan, wanted).items()
            if index in own
        }


def _check_size(stage: Stage, departures: dict[int, Parcel], limit: int) -> None:
    """An expanded tensor costs nothing until it is sent, so count it first."""
    for parcel in departures.values():
        size = 0
        for tensor in parcel.tensors:
            size += tensor.nbytes if tensor.layout is torch.strided else 0
        if size > limit:
            raise TooLargeError(
                f"the result of {stage.names} has {size:,} bytes, over the limit of {limit:,}; "
                "send less at a time"
            )
