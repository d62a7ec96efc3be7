"""One autograd node around a whole run, whose graph lies in the workers."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hetero.engine.dispatcher import Dispatcher
from hetero.engine.runs import BackwardRun, Deadline, ForwardRun, outputs_of
from hetero.engine.waiting import complete
from hetero.errors import HeteroError, ModuleError, summarize
from hetero.wire.values import Parcel

WayBack = Callable[[Sequence[Tensor | None], bool, bool], Sequence[Tensor | None]]
"""From the outputs' gradients, `reaches_weights` and `keeps_graph`, to the inputs' gradients."""


def attach(inputs: Sequence[Tensor], outputs: Sequence[Tensor], way_back: WayBack) -> list[Tensor]:
    """Join tensors that were computed elsewhere to this process's graph.

    Those that required a gradient there do here. `way_back` lives as long as the graph.
    """
    # Without one input that requires grad, torch would skip backward, and the weights with it.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return list(_Elsewhere.apply(way_back, outputs, anchor, *inputs))


class _Elsewhere(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way_back: WayBack, outputs: Sequence[Tensor], *inputs: Tensor) -> Any:
        ctx.way_back = way_back
        ctx.set_materialize_grads(False)
        results = [output.detach() for output in outputs]
        constant = [new for new, old in zip(results, outputs, strict=True) if not old.requires_grad]
        ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise ModuleError("second derivatives do not cross workers; drop create_graph=True")
        # The anchor stands for the remote weights: `torch.autograd.grad` leaves it out.
        reaches_weights = torch._C._will_engine_execute_node(ctx.next_functions[0][0])
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        return None, None, None, *ctx.way_back(gradients, reaches_weights, keeps_graph)


class RecordedRun(ForwardRun):
    """A forward run whose stages keep their activations. It gives what came back, unopened."""

    def finish(self) -> dict[tuple[int, int], Parcel]:
        return self.values


def run_with_autograd(
    dispatcher: Dispatcher, run: RecordedRun, owner: object, on_weight_gradients: Callable[[], None]
) -> dict[str, Any]:
    """`owner` is kept alive for as long as a backward may need its workers."""
    inputs = [tensor for parcel in run.sent.values() for tensor in parcel.tensors]
    arrived = complete(dispatcher, run)
    tape = _Tape(dispatcher, run, arrived, owner, on_weight_gradients)
    outputs = [tensor for parcel in arrived.values() for tensor in parcel.tensors]
    attached = iter(attach(inputs, outputs, tape))
    values = {
        key: Parcel(parcel.skeleton, [next(attached) for _ in parcel.tensors])
        for key, parcel in arrived.items()
    }
    return outputs_of(run.caller, run.ticket.wanted, values)


class _Tape:
    """The caller's claim on a run's activations. When the last output dies, so do they.

    The workers know those by the forward's id, so the backwards of one forward take turns.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        run: RecordedRun,
        arrived: dict[tuple[int, int], Parcel],
        owner: object,
        on_weight_gradients: Callable[[], None],
    ) -> None:
        self._dispatcher = dispatcher
        self._run = run
        self._owner = owner
        self._on_weight_gradients = on_weight_gradients
        self._counts = {stage: len(parcel.tensors) for (_, stage), parcel in arrived.items()}
        self._release = weakref.finalize(self, dispatcher.release_later, run.id)
        self._turn = threading.Lock()
        self._failure: HeteroError | None = None

    def __call__(
        self, gradients: Sequence[Tensor | None], reaches_weights: bool, keeps_graph: bool
    ) -> list[Tensor | None]:
        deadline = Deadline(self._run.deadline.seconds)
        if not self._turn.acquire(timeout=min(deadline.left, threading.TIMEOUT_MAX)):
            raise deadline.missed("other backwards of the same forward ran")
        try:
            return self._backward(deadline, gradients, reaches_weights, keeps_graph)
        finally:
            self._turn.release()

    def _backward(
        self,
        deadline: Deadline,
        gradients: Sequence[Tensor | None],
        reaches_weights: bool,
        keeps_graph: bool,
    ) -> list[Tensor | None]:
        if self._failure is not None:
            raise type(self._failure)(
                f"this forward's activations went with an earlier backward that failed "
                f"({self._failure}); run the forward again"
            )
        if not self._release.alive:
            raise ModuleError(
                "the workers freed this forward's activations in an earlier backward; pass "
                "retain_graph=True to that one, or add the outputs up and call backward once"
            )
        remaining = iter(gradients)
        by_stage = {
            stage: [next(remaining) for _ in range(count)] for stage, count in self._counts.items()
        }
        backward = BackwardRun(self._run, deadline, by_stage, reaches_weights, keeps_graph)
        if reaches_weights:
            self._on_weight_gradients()
        try:
            return complete(self._dispatcher, backward)
        except BaseException as error:
            self._failure = (
                error.again() if isinstance(error, HeteroError) else ModuleError(summarize(error))
            )
            self._release()
            raise
        finally:
            if not keeps_graph:
                self._release.detach()
