"""A run, as its caller sees it: the messages that begin it, and the answers that end it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from threading import Condition
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from hetero.errors import DeadlineError, GpuMemoryError
from hetero.scheduler.plan import CALLER
from hetero.transport.messages import Backward, Forward, Pieces, RunMeta
from hetero.transport.values import FlatValue, pack
from hetero.worker.compile_time import CompileTime
from hetero.worker.stages.wiring import StageWiring
from hetero.worker.torch_settings import current_settings

Route = tuple[int, ...]
Outgoing = tuple[Route, Forward | Backward, FlatValue]
Ending = Callable[[Any, BaseException | None], None]
"""Told a run's result, or else its error."""

_LOOK_SECONDS = 0.02


class Deadline:
    """Once it knows its workers' `compile_time`, it stands still while they compile."""

    def __init__(
        self, seconds: float, since: float | None = None, compile_time: CompileTime | None = None
    ) -> None:
        self.seconds = seconds
        self.compile_time = compile_time
        self._since = time.monotonic() if since is None else since

    @property
    def left(self) -> float:
        excused = self.compile_time.since(self._since) if self.compile_time else 0.0
        return max(0.0, self._since + self.seconds + excused - time.monotonic())

    @property
    def has_passed(self) -> bool:
        return time.monotonic() > self._since + self.seconds and not self.left

    @property
    def next_look(self) -> float:
        """The seconds to wait before asking again whether it has passed."""
        is_extended = time.monotonic() > self._since + self.seconds
        return max(self.left, _LOOK_SECONDS * is_extended)

    def wait_for(self, condition: Condition, predicate: Callable[[], bool]) -> bool:
        while not condition.wait_for(predicate, self.next_look):
            if self.has_passed:
                return False
        return True

    def renew(self) -> None:
        self._since = time.monotonic()

    def missed(self, doing: str) -> DeadlineError:
        return DeadlineError(
            f"the deadline of {self.seconds:g} s passed while {doing}; retry, or allow more time"
        )


class Run:
    """Its result is what `finish` makes of it, once every answer is in."""

    is_retried = False  # after the loss of a worker
    is_suspect = False  # it was under way when a worker was lost
    is_exclusive = False  # it was started by whoever paused the others
    on_end: Ending | None = None
    in_parts: Callable[[GpuMemoryError], Any] | None = None  # a blocking way to the same result
    on_pieces: Callable[[list[Any]], None] | None = None  # on any thread; it must not block
    size = 0  # bytes that it sends
    id = -1
    losses_before = 0  # how many workers had been lost when it started
    route: Route = ()

    def __init__(self, caller: StageWiring, deadline: Deadline) -> None:
        self.caller = caller
        self.deadline = deadline
        self.awaited = 0
        # By micro-batch and stage.
        self.values: dict[tuple[int, int], FlatValue] = {}
        self.gradients: dict[tuple[int, int], FlatValue] = {}
        self.awaits_pieces = False

    def begin(self, new_id: int, route: Route) -> Iterator[Outgoing]:
        """Start afresh. The messages are made as they are taken, outside the dispatcher's lock."""
        raise NotImplementedError

    def finish(self) -> Any:
        raise NotImplementedError

    def accept(self, header: Forward | Backward | Pieces, payload: FlatValue) -> bool:
        """True if this was the last answer. With pieces, the deadline is for the next of them."""
        if isinstance(header, Forward):
            self.values[header.meta.micro_batch, header.source] = payload
        elif isinstance(header, Backward):
            self.gradients[header.micro_batch, header.source] = payload
        elif self.on_pieces is not None:
            self.awaits_pieces = not header.is_last
            self.deadline.renew()
            self.on_pieces(header.pieces)
        return len(self.values) + len(self.gradients) == self.awaited and not self.awaits_pieces

    def let_go(self) -> None:
        """Drop every tensor, and the waiter, since a run that has ended may be kept for long."""
        self.values, self.gradients, self.on_end, self.in_parts = {}, {}, None, None
        self.on_pieces = None


class ForwardRun(Run):
    """One batch forward. With `meta.seeds` it also goes backward by itself."""

    def __init__(
        self, caller: StageWiring, deadline: Deadline, meta: RunMeta, inputs: Mapping[str, Any]
    ) -> None:
        super().__init__(caller, deadline)
        self.meta = meta
        meta.settings = current_settings()
        self.sent = payloads_for(caller, inputs)
        for payload in self.sent.values():
            self.size += payload.count_bytes()
        self.awaited = len(caller.incoming) + (0 if meta.seeds is None else len(caller.outgoing))

    def begin(self, new_id: int, route: Route) -> Iterator[Outgoing]:
        # Training moves buffers, such as running means, so it keeps to the first replicas.
        self.id, self.route = new_id, route if self.meta.randomness is None else ()
        self.values, self.gradients, self.awaits_pieces = {}, {}, self.on_pieces is not None
        return forward_messages(replace(self.meta, run=new_id, route=self.route), self.sent)

    def finish(self) -> Any:
        for payload in self.values.values():
            for tensor in payload.tensors:
                if tensor.requires_grad:  # a weight, handed on
                    tensor.requires_grad = False
        return outputs_of(self.caller, self.meta.wanted, self.values)

    def let_go(self) -> None:
        super().let_go()
        self.sent = {}


class GradientRun(ForwardRun):
    """Gives the outputs, and the gradient of each input in `wrt`."""

    wrt: Sequence[str] = ()

    def finish(self) -> tuple[dict[str, Any], dict[str, Tensor | None]]:
        sums: dict[str, Tensor] = {}
        for edge in self.caller.outgoing:
            sent = self.sent[edge.target]
            gradients = self.gradients[0, edge.target].unpack()
            by_tensor = dict(zip(map(id, sent.tensors), gradients, strict=True))
            for name, value in zip(edge.references, sent.unpack(), strict=True):
                if (gradient := by_tensor.get(id(value))) is not None:
                    sums[name] = sums[name] + gradient if name in sums else gradient
        return super().finish(), {name: sums.get(name) for name in self.wrt}


class BackwardRun(Run):
    """The way back of an earlier run, through the very replicas that hold its activations."""

    def __init__(
        self,
        forward: Run,
        deadline: Deadline,
        gradients: Mapping[int, Sequence[Tensor | None]],
        reaches_weights: bool,
        keeps_graph: bool,
    ) -> None:
        super().__init__(forward.caller, deadline)
        self.id, self.route, self.losses_before = forward.id, forward.route, forward.losses_before
        self.awaited = len(self.caller.outgoing)
        self._messages: list[Outgoing] = [
            (
                self.route,
                Backward(self.id, 0, CALLER, stage, reaches_weights, keeps_graph),
                pack(own),
            )
            for stage, own in gradients.items()
        ]

    def begin(self, new_id: int, route: Route) -> Iterator[Outgoing]:
        return iter(self._messages)

    def finish(self) -> list[Tensor | None]:
        """One gradient for each tensor that the forward run sent, in that order."""
        edges = self.caller.outgoing
        return [gradient for edge in edges for gradient in self.gradients[0, edge.target].unpack()]

    def let_go(self) -> None:
        super().let_go()
        self._messages = []


def payloads_for(caller: StageWiring, inputs: Mapping[str, Any]) -> dict[int, FlatValue]:
    payloads = {}
    for edge in caller.outgoing:
        payloads[edge.target] = pack([*map(inputs.__getitem__, edge.references)])
    return payloads


def forward_messages(meta: RunMeta, payloads: Mapping[int, FlatValue]) -> Iterator[Outgoing]:
    for stage, payload in payloads.items():
        yield meta.route, Forward(meta, CALLER, stage), payload


def outputs_of(
    caller: StageWiring,
    wanted: Sequence[str],
    values: Mapping[tuple[int, int], FlatValue],
    micro_batch: int = 0,
) -> dict[str, Any]:
    outputs = dict.fromkeys(wanted)
    for edge in caller.incoming:
        outputs.update(zip(edge.references, values[micro_batch, edge.source].unpack(), strict=True))
    return outputs
