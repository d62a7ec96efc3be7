"""A run that autograd can go back through: its activations wait in the workers."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from hetero.adapters import tensors_in
from hetero.errors import HeteroError, ModuleError, summarize
from hetero.runtime.autograd import attach
from hetero.runtime.derived_results import separated
from hetero.runtime.driver import Driver
from hetero.runtime.runs import BackwardRun, Deadline, ForwardRun, Outgoing, Route, outputs_of
from hetero.spec import PipelineSpec, source_of
from hetero.transport.messages import Backward, Forward, Pieces
from hetero.transport.values import FlatValue
from hetero.worker.state.weights import is_plain


class RecordedRun(ForwardRun):
    """A forward run whose stages keep their activations. It gives what came back, unopened."""

    def begin(self, new_id: int, route: Route) -> Iterator[Outgoing]:
        self.derived: dict[int, dict[int, list[int]]] = {}  # by stage, as its header has it
        return super().begin(new_id, route)

    def accept(self, header: Forward | Backward | Pieces, payload: FlatValue) -> bool:
        if isinstance(header, Forward):
            self.derived[header.source] = header.derived or {}
        return super().accept(header, payload)

    def finish(self) -> dict[tuple[int, int], FlatValue]:
        return self.values


def run_with_autograd(
    driver: Driver,
    spec: PipelineSpec,
    run: RecordedRun,
    owner: object,
    on_weight_gradients: Callable[[], None],
) -> dict[str, Any]:
    """`owner` is kept alive for as long as a backward may need its workers."""
    inputs = [tensor for payload in run.sent.values() for tensor in payload.tensors]
    arrived = driver.start(run).wait()
    tape = _Tape(driver, run, arrived, owner, on_weight_gradients)
    outputs = [tensor for payload in arrived.values() for tensor in payload.tensors]
    sources = _sources_among(spec, run, arrived, outputs)
    attached = iter(separated(attach(inputs, outputs, tape), sources, f"pipeline '{spec.name}'"))
    values = {
        key: FlatValue(payload.skeleton, [next(attached) for _ in payload.tensors])
        for key, payload in arrived.items()
    }
    return outputs_of(run.caller, run.meta.wanted, values)


def _sources_among(
    spec: PipelineSpec,
    run: RecordedRun,
    arrived: dict[tuple[int, int], FlatValue],
    outputs: list[Tensor],
) -> dict[int, list[int]]:
    """Within a stage its graph tells which output comes from which, and between stages the spec."""
    places = {
        id(tensor): place
        for place, tensor in enumerate(outputs)
        if tensor.requires_grad and is_plain(tensor)
    }
    if len(places) < 2:
        return {}
    origins: dict[int, tuple[int, set[str]]] = {}
    sources: dict[int, list[int]] = {}
    for edge in run.caller.incoming:
        payload = arrived[0, edge.source]
        own = {
            at: places[id(tensor)]
            for at, tensor in enumerate(payload.tensors)
            if id(tensor) in places
        }
        for at, place in own.items():
            sources[place] = [
                own[source] for source in run.derived[edge.source].get(at, ()) if source in own
            ]
            origins[place] = edge.source, set()
        for reference, value in zip(edge.references, payload.unpack(), strict=True):
            for tensor in (found for found in tensors_in(value) if id(found) in places):
                origins[places[id(tensor)]][1].add(source_of(reference))
    for place, (stage, modules) in origins.items():
        needed = spec.needed(modules)
        sources[place] += [
            other for other, (at, names) in origins.items() if at < stage and names & needed
        ]
    return sources if any(sources.values()) else {}


class _Tape:
    """The caller's claim on a run's activations. When the last output dies, so do they.

    The workers know those by the forward's id, so the backwards of one forward run one at a time.
    """

    def __init__(
        self,
        driver: Driver,
        run: RecordedRun,
        arrived: dict[tuple[int, int], FlatValue],
        owner: object,
        on_weight_gradients: Callable[[], None],
    ) -> None:
        self._driver = driver
        self._run = run
        self._owner = owner
        self._on_weight_gradients = on_weight_gradients
        self._counts = {stage: len(payload.tensors) for (_, stage), payload in arrived.items()}
        self._release = weakref.finalize(self, driver.workers.release_later, run.id)
        self._lock = threading.Lock()
        self._failure: HeteroError | None = None

    def __call__(
        self, gradients: Sequence[Tensor | None], reaches_weights: bool, keeps_graph: bool
    ) -> list[Tensor | None]:
        deadline = Deadline(self._run.deadline.seconds)
        if not self._lock.acquire(timeout=min(deadline.left, threading.TIMEOUT_MAX)):
            raise deadline.missed("other backwards of the same forward ran")
        try:
            return self._backward(deadline, gradients, reaches_weights, keeps_graph)
        finally:
            self._lock.release()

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
            return self._driver.start(backward).wait()
        except BaseException as error:
            self._failure = (
                error.again() if isinstance(error, HeteroError) else ModuleError(summarize(error))
            )
            self._release()
            raise
        finally:
            if not keeps_graph:
                self._release.detach()
