"""Dynamic batching: merge the requests that arrive while an earlier batch runs."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import Struct

from hetero.engine.runs import Ending
from hetero.service.merging import Merger, Values

_TENSORS = Merger()
_TIMER_STEP_SECONDS = 0.001


@dataclass(frozen=True, slots=True)
class Form:
    """What follows from the shapes of a request's inputs, and from the outputs that it wants."""

    outputs: tuple[str, ...]
    rows: int
    result_bytes: int
    kind: Hashable | None  # requests of one kind may be merged; with None it runs alone
    merger: Merger = _TENSORS


class Inference(Struct, eq=False):
    """One request. `on_end` is None once it has ended, or its caller has left."""

    on_end: Ending | None
    started: float
    inputs: Any = None  # as the form's merger takes them
    form: Form = Form((), 0, 0, None)
    batch: "_Batch | None" = None


@dataclass(slots=True)
class _Batch:
    requests: list[Inference]
    due: float | None = None  # when it must start; None if it never waits, nor is waited for
    rows: int = 0
    result_bytes: int = 0
    stop: Callable[[], None] | None = None  # while it runs


Execute = Callable[[Values, Inference, bool, Ending], Callable[[], None]]
"""Starts a run, given its inputs, its oldest request and whether it is merged. Gives its stop."""
End = Callable[[list[Inference], list[Any], BaseException | None], None]
"""Gives each of these requests its own result, or else the error."""


class Batcher:
    """A request waits while another batch runs, or while more keep coming; at most `max_wait`.

    It works by callbacks, since a task and a future for each request cost more than a small model.
    """

    def __init__(
        self,
        execute: Execute,
        end: End,
        max_rows: int,
        max_wait: float,
        max_bytes: int,
    ) -> None:
        self._execute = execute
        self._end = end
        self._max_rows = max_rows
        self._max_wait = max_wait
        self._max_bytes = max_bytes
        self._waiting: dict[Hashable, _Batch] = {}
        self._running = 0
        self._is_timing = False
        self._is_listening = False
        self._arrivals = 0

    def add(self, request: Inference) -> None:
        form = request.form
        if form.kind is None:
            self._start_alone(request)
            return
        batch = self._waiting.get(form.kind)
        if batch is not None and (
            batch.rows + form.rows > self._max_rows
            or batch.result_bytes + form.result_bytes > self._max_bytes
        ):
            self._start_waiting(form.kind)
            batch = None
        if batch is None:
            batch = self._waiting[form.kind] = _Batch([], due=request.started + self._max_wait)
            if not self._running:
                self._listen()
            if not self._is_timing:
                self._start_those_due_in(self._max_wait)
        self._arrivals += 1
        request.batch = batch
        batch.requests.append(request)
        batch.rows += form.rows
        batch.result_bytes += form.result_bytes
        if batch.rows >= self._max_rows:
            self._start_waiting(form.kind)

    def stop_if_unwanted(self, batch: _Batch) -> None:
        """Call it when the caller of one of its requests has left."""
        if batch.stop is not None and not any(request.on_end for request in batch.requests):
            batch.stop()
            self._make_way(batch)

    def _start_alone(self, request: Inference) -> None:
        request.batch = _Batch([request])
        self._start(request.batch)

    def _start_waiting(self, kind: Hashable) -> None:
        self._start(self._waiting.pop(kind))

    def _start_all(self) -> None:
        for kind in list(self._waiting):
            self._start_waiting(kind)

    def _start_when_quiet(self, arrivals_before: int) -> None:
        """That is, after a turn of the loop in which it has read no further request."""
        self._is_listening = False
        if self._waiting and not self._running:
            if self._arrivals == arrivals_before:
                self._start_all()
            else:
                self._listen(self._arrivals)

    def _listen(self, arrivals_before: int = -1) -> None:
        if not self._is_listening:
            self._is_listening = True
            asyncio.get_running_loop().call_soon(self._start_when_quiet, arrivals_before)

    def _start_those_due_in(self, seconds: float) -> None:
        """One timer serves all batches, since setting and cancelling one is dear."""
        self._is_timing = True
        asyncio.get_running_loop().call_later(seconds, self._start_those_due)

    def _start_those_due(self) -> None:
        self._is_timing = False
        for kind, batch in list(self._waiting.items()):  # the oldest comes first
            assert batch.due is not None
            if (left := batch.due - time.monotonic()) >= _TIMER_STEP_SECONDS:
                self._start_those_due_in(left)
                return
            self._start_waiting(kind)

    def _start(self, batch: _Batch) -> None:
        requests = batch.requests = [request for request in batch.requests if request.on_end]
        if not requests:
            return
        finish = partial(self._finish, batch)
        try:
            inputs = requests[0].form.merger.merge([request.inputs for request in requests])
            batch.stop = self._execute(inputs, requests[0], len(requests) > 1, finish)
        except Exception as error:  # later, since no request may end before `add` returns
            asyncio.get_running_loop().call_soon(self._share_out, requests, None, error)
        else:
            self._running += batch.due is not None

    def _make_way(self, batch: _Batch) -> None:
        batch.stop = None
        if batch.due is None:
            return
        self._running -= 1
        if sum([each.rows for each in self._waiting.values()]) >= batch.rows:
            self._start_all()  # now, so that the workers compute while we answer
        elif self._waiting:
            self._listen()  # those that we answer may come straight back

    def _finish(self, batch: _Batch, outputs: Values | None, error: BaseException | None) -> None:
        self._make_way(batch)
        self._share_out(batch.requests, outputs, error)

    def _share_out(
        self, requests: list[Inference], outputs: Values | None, error: BaseException | None
    ) -> None:
        merger, sizes = requests[0].form.merger, [request.form.rows for request in requests]
        if outputs is not None and (shares := merger.split(outputs, sizes)) is not None:
            self._end(requests, shares, None)
        elif len(requests) == 1:
            self._end(requests, [None], error)
        else:  # one request may be at fault, or the outputs have no rows after all
            for request in requests:
                self._start_alone(request)
