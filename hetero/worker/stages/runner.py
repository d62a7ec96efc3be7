"""A worker's stages: each computes when its inputs are in, and pushes its results on."""

import math
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import chain, islice
from typing import TypeVar

import torch
from msgspec.structs import replace

from hetero.errors import ConversionError, ModuleError, TooLargeError, UnavailableError, summarize
from hetero.modules.construction.generators import seed_python
from hetero.modules.hf.answers import Piece
from hetero.scheduler.plan import CALLER, Plan
from hetero.spec import PipelineSpec
from hetero.transport.messages import MEASURED, Backward, Forward, Pieces, RunMeta, StateChanged
from hetero.transport.transport import CALLER_ADDRESS
from hetero.transport.values import FlatValue, pack
from hetero.worker.context import WorkerContext
from hetero.worker.stages.generating import Generating, Results, SuspendedForward
from hetero.worker.stages.graphs import derived_among
from hetero.worker.stages.progress import Progress
from hetero.worker.stages.stage import Stage
from hetero.worker.stages.wiring import Addresses, wire
from hetero.worker.state.module_state import ModuleState
from hetero.worker.tasks.coroutines import Coroutine
from hetero.worker.tasks.overlap import Overlap, OverlappingTask, WeightUses
from hetero.worker.tasks.schedule import Direction
from hetero.worker.torch_settings import check_autocast
from hetero.worker.training.step import TrainingStep

_REMEMBERED_RELEASES = 4096  # far more than the runs that the caller's window lets be under way
_UPLOADS_AHEAD = 2  # batches that may wait in a GPU's memory while it computes another
_WATCHED_FORWARDS = 16
_FORWARDS_BETWEEN_STEPS = 32  # of generation; so many prompts can join at once

Result = TypeVar("Result")
Task = tuple[int, Callable[[], None]]
"""The run that fails if the function raises, and the function."""


class StageRunner:
    """What it keeps of a run is held under the run's id: a `Progress` for each stage."""

    def __init__(
        self,
        context: WorkerContext,
        spec: PipelineSpec,
        plan: Plan,
        step: TrainingStep,
        state: ModuleState,
        max_result_bytes: int | None,
    ) -> None:
        for module in spec.modules:
            if module.name in context.weights.modules:
                check_autocast(module.name, spec.autocast_of(module), context.device)
        self._context = context
        self._transport = context.transport
        self._runs: dict[int, dict[int, Progress]] = context.held
        self._spec = spec
        self._plan = plan
        self._step = step
        self._state = state if state.exists() else None
        self._inferences = 0
        self._max_result_bytes = max_result_bytes
        self._replicas = next(
            len(worker.replicas) for worker in plan.workers if worker.name == context.name
        )
        self._addresses = Addresses(plan)
        self._depth = _most_held(plan, self._replicas)
        self._at_once = _stages_at_once(plan)
        self._stages_for = lru_cache(maxsize=64)(self._wire_stages)
        self._active: dict[Progress, None] = {}  # those that may have something to do
        self._released: dict[int, None] = {}  # the latest runs that must not go on
        self._seeded_run = -1
        self._generating = Generating()
        self._forwards_since_step = 0
        self._overlap = context.overlap
        calls_peers = any(worker.part_of == context.name for worker in plan.workers)
        self._ordered = list(context.weights.trainable().values()) if calls_peers else []
        for weight in self._ordered:
            weight.register_hook(partial(_await_earlier_gradients, self._overlap, [weight]))

    def accept(self, header: Forward | Backward, payload: FlatValue) -> None:
        if isinstance(header, Forward):
            self._accept_values(header, payload)
        else:
            self._accept_gradients(header, payload)

    def cancel(self, run: int) -> None:
        for progress in self._runs.pop(run, {}).values():
            self._active.pop(progress, None)
        self._overlap.cancel(run)
        self._generating.cancel(run)
        self._released[run] = None
        if len(self._released) > _REMEMBERED_RELEASES:
            del self._released[next(iter(self._released))]

    def join(self, meta: RunMeta) -> None:
        """Take part in a run whose stage lies on another worker, and calls this one."""
        if meta.run in self._released:
            raise UnavailableError("the run has ended")
        if meta.trains:
            self._step.begin(meta.run, meta.steps_before)
        if meta.randomness is not None and meta.run != self._seeded_run:
            self._seeded_run = meta.run  # torch's generator comes with each call
            seed_python(zlib.crc32(self._context.name.encode(), meta.randomness))

    def has_tasks(self) -> bool:
        return bool(self._active or self._generating) or self._overlap.next_ready() is not None

    def next_task(self) -> Task | None:
        """Any that has begun and can go on; else any backward, else the oldest forward.

        When there is none of these, or many have passed, the generations take a step.
        """
        if (begun := self._overlap.next_ready()) is not None:
            return begun.meta.run, partial(self._overlap.resume, begun)
        if (ready := self._generating.take_ready()) is not None:
            return ready.meta.run, partial(self._go_on, ready, {}, None)
        oldest = None
        for progress in list(self._active):
            direction = progress.next_direction(self._depth)
            if direction == "backward":
                return progress.run, partial(self._begin_backward, progress)
            if direction is None:
                del self._active[progress]
            elif oldest is None:
                oldest = progress
        if (waiting := self._generating.oldest()) is not None:
            self._forwards_since_step += 1
            if oldest is None or self._forwards_since_step > _FORWARDS_BETWEEN_STEPS:
                return waiting.meta.run, partial(self._generate, waiting)
        return None if oldest is None else (oldest.run, partial(self._begin_forward, oldest))

    def _accept_values(self, header: Forward, payload: FlatValue) -> None:
        meta = header.meta
        if meta.run in self._released:
            return
        stage = self._stages_for(meta.wanted)[header.target]
        stages = self._runs.setdefault(meta.run, {})
        progress = stages.get(header.target)
        if progress is None:
            count = len(range(self._context.replica, meta.micro_batches, self._replicas)) or 1
            progress = stages[header.target] = Progress(meta.run, stage, count)
        if progress.take_values(meta.micro_batch // self._replicas, header, payload):
            self._active[progress] = None

    def _accept_gradients(self, header: Backward, payload: FlatValue | None) -> None:
        progress = self._runs.get(header.run, {}).get(header.target)  # None if it was released
        number = header.micro_batch // self._replicas
        if progress is not None and progress.take_gradients(number, header, payload):
            self._active[progress] = None

    def _begin_forward(self, progress: Progress) -> None:
        number, progress.forwards_begun = progress.forwards_begun, progress.forwards_begun + 1
        meta = progress.ready_forward.pop(number)
        if progress.stage.peers:
            uses = WeightUses(map(id, self._ordered) if meta.differentiable else ())
            work = partial(self._forward, progress, number, meta, uses)
            self._overlap_with_others(progress.stage, meta, "forward", uses, work)
        else:
            self._forward(progress, number, meta, None)

    def _begin_backward(self, progress: Progress) -> None:
        number = progress.backwards_begun
        cause, activations = progress.ready_backward.pop(number), progress.held[number]
        progress.backwards_begun += not cause.keeps_graph
        work = partial(self._backward, progress, number, cause)
        if activations.uses is None:
            work()
        else:
            uses = activations.uses.copy()
            self._overlap_with_others(progress.stage, activations.meta, "backward", uses, work)

    def _overlap_with_others(
        self,
        stage: Stage,
        meta: RunMeta,
        direction: Direction,
        uses: WeightUses,
        work: Callable[[], None],
    ) -> None:
        """Enough may be under way to keep each of the stage's peers busy, and one more."""
        at_once = stage.peers + 1 if stage.overlaps else 1
        is_seeded = stage.overlaps and direction == "forward" and meta.randomness is not None
        coroutine = Coroutine(
            work, self._context.device, not self._context.is_in_process, is_seeded
        )
        prepare = partial(self._set_modes, stage, meta)
        self._overlap.add(
            OverlappingTask(meta, stage.index, direction, at_once, uses, prepare, coroutine)
        )

    def _forward(
        self, progress: Progress, number: int, meta: RunMeta, uses: WeightUses | None
    ) -> None:
        stage = progress.stage
        if meta.trains:
            self._step.begin(meta.run, meta.steps_before)
        arrivals = progress.values.pop(number)
        if stage.generates and meta.randomness is None and not meta.is_dry:
            work = stage.generate(meta, arrivals, partial(self._tell, meta.run))
            self._go_on(SuspendedForward(progress, number, meta, work), arrivals, uses)
            return
        started = time.perf_counter()
        self._prepare(stage, meta, arrivals)
        if self._state is not None and meta.randomness is None and not meta.is_dry:
            results = self._watched(meta, partial(stage.forward, meta, arrivals))
        else:
            results = stage.forward(meta, arrivals)
        self._end_forward(progress, number, meta, uses, results, started)

    def _go_on(
        self, forward: SuspendedForward, arrivals: dict[int, FlatValue], uses: WeightUses | None
    ) -> None:
        started = time.perf_counter() - forward.seconds
        self._prepare(forward.progress.stage, forward.meta, arrivals)
        if (results := self._watched(forward.meta, forward.go_on)) is not None:
            self._end_forward(
                forward.progress, forward.number, forward.meta, uses, results, started
            )
        else:
            forward.seconds = time.perf_counter() - started
            self._generating.add(forward)

    def _generate(self, oldest: SuspendedForward) -> None:
        self._forwards_since_step = 0
        self._set_modes(oldest.progress.stage, oldest.meta)
        self._generating.step()

    def _tell(self, run: int, pieces: list[Piece], is_last: bool) -> None:
        """In the plain way one task makes all of a run's tokens, so it checks in after each."""
        self._transport.send(CALLER_ADDRESS, Pieces(run, pieces, is_last))
        if not (is_last or self._generating.is_stepping) and self._context.check_in(run):
            raise UnavailableError("the run has ended")

    def _end_forward(
        self,
        progress: Progress,
        number: int,
        meta: RunMeta,
        uses: WeightUses | None,
        results: Results,
        started: float,
    ) -> None:
        stage, (departures, activations) = progress.stage, results
        self._wait_for_device(stage)
        ended = time.perf_counter()
        if (limit := self._max_result_bytes) is not None:
            _check_size(stage, departures, limit)
        self._count(stage, "forward", meta, started, ended)
        # Other workers first: the caller is only waiting.
        for target, payload in reversed(departures.items()):
            header = Forward(meta, stage.index, target)
            if meta.differentiable and target == CALLER and meta.seeds is None:
                header.derived = derived_among(payload.tensors)
            self._push(stage, meta, header, payload)
        progress.forwards_done += 1
        if activations is not None:
            activations.uses = uses
            progress.held[number] = activations
            self._transport.meter.count_held(stage.index, len(progress.held))
            if meta.seeds is not None and CALLER in activations.sent:
                reaches_weights = meta.trains or meta.is_dry
                cause = Backward(meta.run, meta.micro_batch, CALLER, stage.index, reaches_weights)
                self._accept_gradients(cause, None)
        self._finish_if_done(progress)

    def _watched(self, meta: RunMeta, infer: Callable[[], Result]) -> Result:
        """It watches the first few forwards, and then every one whose number is a power of two."""
        self._inferences = number = self._inferences + 1
        if (state := self._state) is None or (number > _WATCHED_FORWARDS and number & (number - 1)):
            return infer()
        before, results = state.declared(), infer()
        if state.declared() != before:
            self._state = None
            self._transport.send(CALLER_ADDRESS, StateChanged(meta.run, self._transport.address))
        return results

    def _backward(self, progress: Progress, number: int, cause: Backward) -> None:
        stage, arrivals, activations = (
            progress.stage,
            progress.gradients.pop(number),
            progress.held[number],
        )
        meta = activations.meta
        is_last = meta.trains and number + 1 == progress.count
        started = time.perf_counter()
        self._prepare(stage, meta, arrivals)
        with self._step.during_backward(is_last):
            departures = stage.backward(
                activations, arrivals, cause.reaches_weights, cause.keeps_graph
            )
        self._wait_for_device(stage)
        self._count(stage, "backward", meta, started, time.perf_counter())
        if meta.trains and not is_last:
            departures.pop(CALLER, None)  # it takes no gradient, and awaits only the last
        for source, payload in departures.items():
            self._push(stage, meta, replace(cause, source=stage.index, target=source), payload)
        if not cause.keeps_graph:
            del progress.held[number]
        self._finish_if_done(progress)
        if is_last and meta.measures:
            self._measure_if_done(meta)

    def _measure_if_done(self, meta: RunMeta) -> None:
        """Unasked, which saves the step a round trip."""
        stages = self._stages_for(meta.wanted)
        if self._step.count_finished_stage() == len(stages):
            first = min(stages)
            at_once = self._at_once[first] * meta.takes_turns
            squares = self._step.measure(meta.run, meta.steps_before, at_once)
            header = Backward(meta.run, MEASURED, first, CALLER, reaches_weights=True)
            self._transport.send(CALLER_ADDRESS, header, pack(squares))

    def _prepare(self, stage: Stage, meta: RunMeta, arrivals: dict[int, FlatValue]) -> None:
        self._set_modes(stage, meta)
        if self._context.direct_copies is not None:
            self._context.upload(arrivals.values(), self._upcoming())

    def _set_modes(self, stage: Stage, meta: RunMeta) -> None:
        context = self._context
        context.settings.follow(meta.settings)
        context.choose_threads(meta.is_inference, self._at_once[stage.index] * meta.takes_turns)
        context.weights.set_training(meta.randomness is not None)

    def _upcoming(self) -> Iterator[FlatValue]:
        """What the next tasks will read, in about the order of `next_task`."""
        waiting = chain(
            *(progress.gradients.values() for progress in self._active),
            *(progress.values.values() for progress in self._active),
        )
        for arrivals in islice(waiting, _UPLOADS_AHEAD):
            yield from arrivals.values()

    def _count(
        self, stage: Stage, direction: str, meta: RunMeta, started: float, ended: float
    ) -> None:
        if not meta.is_dry:
            self._transport.meter.count_stage(
                stage.index, direction, meta.run, meta.micro_batch, started, ended
            )

    def _wait_for_device(self, stage: Stage) -> None:
        try:
            self._context.synchronize()
        except RuntimeError as error:
            raise ModuleError(f"{stage.names} failed on the GPU: {summarize(error)}") from error

    def _push(
        self, stage: Stage, meta: RunMeta, header: Forward | Backward, payload: FlatValue
    ) -> None:
        target = header.target
        if target == CALLER and meta.trains:
            # It can do nothing until the step ends, and would take a core to read each. The
            # scalars are copied, since their graph would keep the micro-batch's inputs alive.
            payload = FlatValue(
                payload.skeleton, [tensor.detach().clone() for tensor in payload.tensors]
            )
            self._runs[meta.run][stage.index].for_caller.append((header, payload))
            return
        address = self._address_of(target, meta)
        if address == self._transport.address:
            # No copy, and no trip off the device; but each stage has a graph of its own.
            tensors = [
                tensor.detach().requires_grad_(tensor.requires_grad) for tensor in payload.tensors
            ]
            self.accept(header, FlatValue(payload.skeleton, tensors))
            return
        try:
            self._transport.send(address, header, payload)
        except ConversionError as error:
            raise ModuleError(f"a result of {stage.names} cannot be sent: {error}") from error

    def _address_of(self, stage: int, meta: RunMeta) -> str:
        return CALLER_ADDRESS if stage == CALLER else self._addresses.of(stage, meta.route)

    def _finish_if_done(self, progress: Progress) -> None:
        if progress.is_done:
            self._active.pop(progress, None)
            for message in progress.for_caller:
                self._transport.send(CALLER_ADDRESS, *message)
            stages = self._runs[progress.run]
            del stages[progress.stage.index]
            if not stages:
                del self._runs[progress.run]

    def _wire_stages(self, wanted: tuple[str, ...]) -> dict[int, Stage]:
        spec, plan = self._spec, self._plan
        own = {stage.index for stage in plan.stages if stage.worker == self._context.name}
        return {
            index: Stage(
                index,
                wiring,
                self._context.weights.modules,
                self._context.device,
                spec,
                shares_inputs=any(edge.source in own for edge in wiring.incoming),
            )
            for index, wiring in wire(spec, plan, wanted).items()
            if index in own
        }


def _await_earlier_gradients(
    overlap: Overlap, weights: list[torch.Tensor], gradient: torch.Tensor
) -> None:
    overlap.await_earlier_gradients(weights)


def _most_held(plan: Plan, own_replicas: int) -> int:
    """The stages on the longest path and the workers that they call, for each replica it feeds."""
    path = len({stage.depth for stage in plan.stages}) + sum(bool(e.part_of) for e in plan.workers)
    return path * math.ceil(max(len(worker.replicas) for worker in plan.workers) / own_replicas)


def _stages_at_once(plan: Plan) -> list[int]:
    """For each stage: how many on its node compute when it does, in a step of one micro-batch."""
    nodes = {worker.name: worker.replicas[0].node for worker in plan.workers}
    counts = Counter((nodes[stage.worker], stage.depth) for stage in plan.stages)
    return [counts[nodes[stage.worker], stage.depth] for stage in plan.stages]


def _check_size(stage: Stage, departures: dict[int, FlatValue], limit: int) -> None:
    """An expanded tensor costs nothing until it is sent, so count it first."""
    for payload in departures.values():
        size = 0
        for tensor in payload.tensors:
            size += tensor.nbytes if tensor.layout is torch.strided else 0
        if size > limit:
            raise TooLargeError(
                f"the result of {stage.names} has {size:,} bytes, over the limit of {limit:,}; "
                "send less at a time"
            )
