"""Dynamic batching: merge the requests that arrive while an earlier batch runs."""

import asyncio
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec import Struct

from hetero.data.batches import join_rows, split_rows
from hetero.errors import DeadlineError, UnavailableError
from hetero.runtime.runs import Deadline, Ending
from hetero.service.merging import MergeValidator
from hetero.service.signatures import RequestSignature, Values

_TIMER_STEP_SECONDS = 0.001
_LATENESS_SECONDS = 0.05  # by which a deadline may be overrun, to save a timer for each request
_NOT_VALIDATED = RequestSignature((), 0, 0, None)


class Inference(Struct, eq=False):
    """One request. `on_end` is None once it has ended, or its caller has left."""

    on_end: Ending | None
    started: float  # by `time.monotonic()`
    inputs: Any = None
    signature: RequestSignature = _NOT_VALIDATED
    batch: "_Batch | None" = None
    validation: "asyncio.Task[None] | None" = None  # while inputs of a new shape are checked


@dataclass(slots=True)
class _Batch:
    requests: list[Inference]
    due: float | None = None  # when it must start; None for a request that runs alone
    rows: int = 0
    result_bytes: int = 0
    stop: Callable[[], None] | None = None  # set while it runs
    times: list[float] = field(default_factory=list)  # when it started, was sent and came back
    timers: Sequence[asyncio.TimerHandle] = ()
    on_done: Callable[[bool], None] | None = None  # called with whether it succeeded


Execute = Callable[[Values, Inference, Ending], Callable[[], None]]
"""Starts a run, given its inputs and its newest request. Returns a function that cancels it."""
End = Callable[[list[Inference], list[Any], BaseException | None], None]
"""Gives each of these requests its own result, or else the error."""


class Batcher:
    """Merges requests with the same `merge_key`, runs them as one, and splits the outputs.

    A waiting batch starts when it is full, when its oldest request has waited `max_wait`, or when
    nothing is running and a turn of the event loop brings no new request. If a merged run fails,
    its requests run again one by one, so that only the one at fault gets the error.

    It works by callbacks, since a task and a future for each request cost more than a small model.
    """

    def __init__(
        self,
        execute: Execute,
        end: End,
        max_rows: int,
        max_wait: float,
        max_bytes: int,
        deadline: float,
    ) -> None:
        self._execute = execute
        self._end = end
        self._max_rows = max_rows
        self._max_wait = max_wait
        self._max_bytes = max_bytes
        self._deadline = deadline
        self._waiting: dict[Hashable, _Batch] = {}
        self._running = 0
        self._has_timer = False
        self._is_watching_arrivals = False
        self._arrivals = 0

    def add(self, request: Inference) -> None:
        """Queue a validated request. It never ends before this returns."""
        signature = request.signature
        key, validator = signature.merge_key, signature.validator
        if key is None or (validator and validator.verdict.mixing):
            self._start_alone(request)
            return
        batch = self._waiting.get(key)
        if batch is not None and (
            batch.rows + signature.rows > self._max_rows
            or batch.result_bytes + signature.result_bytes > self._max_bytes
        ):
            self._start_waiting(key)
            batch = None
        if batch is None:
            batch = self._waiting[key] = _Batch([], due=request.started + self._max_wait)
            if not self._running:
                self._watch_arrivals()
            if not self._has_timer:
                self._start_those_due_in(self._max_wait)
        self._arrivals += 1
        request.batch = batch
        batch.requests.append(request)
        batch.rows += signature.rows
        batch.result_bytes += signature.result_bytes
        if batch.rows >= self._max_rows:
            self._start_waiting(key)

    def stop_if_unwanted(self, batch: _Batch) -> None:
        """Cancel a running batch if the callers of all its requests have left."""
        if batch.stop is not None and not any(request.on_end for request in batch.requests):
            batch.stop()
            self._release(batch)
            _report(batch, False)

    def _start_alone(
        self, request: Inference, on_done: Callable[[bool], None] | None = None
    ) -> None:
        request.batch = _Batch([request], on_done=on_done)
        self._start(request.batch)

    def _start_for_trial(self, requests: list[Inference], validator: MergeValidator) -> None:
        """Run the requests one by one, and then hand those that succeeded to the validator."""
        answered: list[Values] = []
        running = set(requests)

        def on_done(request: Inference, is_answered: bool) -> None:
            running.remove(request)
            if is_answered:
                answered.append(request.inputs)
            if not running:
                validator.start_trial(answered)

        for request in requests:
            self._start_alone(request, partial(on_done, request))

    def _start_waiting(self, key: Hashable) -> None:
        self._start(self._waiting.pop(key))

    def _start_all(self) -> None:
        for key in list(self._waiting):
            self._start_waiting(key)

    def _start_when_quiet(self, arrivals_before: int) -> None:
        """Start the waiting batches, unless the last turn of the loop brought a request."""
        self._is_watching_arrivals = False
        if self._waiting and not self._running:
            if self._arrivals == arrivals_before:
                self._start_all()
            else:
                self._watch_arrivals(self._arrivals)

    def _watch_arrivals(self, arrivals_before: int = -1) -> None:
        if not self._is_watching_arrivals:
            self._is_watching_arrivals = True
            asyncio.get_running_loop().call_soon(self._start_when_quiet, arrivals_before)

    def _start_those_due_in(self, seconds: float) -> None:
        """One timer serves all batches, since setting and cancelling one is costly."""
        self._has_timer = True
        asyncio.get_running_loop().call_later(seconds, self._start_those_due)

    def _start_those_due(self) -> None:
        self._has_timer = False
        for key, batch in list(self._waiting.items()):  # the oldest comes first
            assert batch.due is not None
            if (left := batch.due - time.monotonic()) >= _TIMER_STEP_SECONDS:
                self._start_those_due_in(left)
                return
            self._start_waiting(key)

    def _start(self, batch: _Batch) -> None:
        requests = batch.requests = [request for request in batch.requests if request.on_end]
        if not requests:
            return
        batch.times.append(time.monotonic())
        is_merged, validator = len(requests) > 1, requests[0].signature.validator
        try:
            inputs = (
                join_rows([each.inputs for each in requests]) if is_merged else requests[0].inputs
            )
            if is_merged and validator and not validator.allows(inputs, batch.rows):
                self._start_for_trial(requests, validator)
                return
            batch.stop = self._execute(inputs, requests[-1], partial(self._finish, batch))
        except Exception as error:  # later, since no request may end before `add` returns
            _report(batch, False)
            asyncio.get_running_loop().call_soon(self._distribute, requests, None, error)
        else:
            batch.times.append(time.monotonic())
            self._running += batch.due is not None
            if requests[-1].started - requests[0].started > _LATENESS_SECONDS:
                self._set_deadline_timers(batch)

    def _set_deadline_timers(self, batch: _Batch) -> None:
        """A run lasts until its newest request's deadline, so older ones must leave it sooner."""
        loop, now = asyncio.get_running_loop(), time.monotonic()
        batch.timers = [
            loop.call_later(request.started + self._deadline - now, self._expire, request)
            for request in batch.requests[:-1]
        ]

    def _expire(self, request: Inference) -> None:
        batch = request.batch
        self._end([request], [None], Deadline(self._deadline).missed("the workers computed"))
        if batch is not None:
            self.stop_if_unwanted(batch)

    def _release(self, batch: _Batch) -> None:
        """The batch runs no more, so those that wait may start."""
        batch.stop = None
        for timer in batch.timers:
            timer.cancel()
        if batch.due is None:
            return
        self._running -= 1
        if sum([each.rows for each in self._waiting.values()]) >= batch.rows:
            self._start_all()  # now, so that the workers compute while we answer
        elif self._waiting:
            self._watch_arrivals()  # the clients being answered may send again at once, and join

    def _finish(self, batch: _Batch, outputs: Values | None, error: BaseException | None) -> None:
        batch.times.append(time.monotonic())
        self._release(batch)
        self._distribute(batch.requests, outputs, error)
        _report(batch, error is None)

    def _distribute(
        self, requests: list[Inference], outputs: Values | None, error: BaseException | None
    ) -> None:
        sizes = [request.signature.rows for request in requests]
        if len(requests) == 1 or isinstance(error, DeadlineError | UnavailableError):
            self._end(requests, [outputs] * len(requests), error)
        elif outputs is not None and (shares := split_rows(outputs, sizes)) is not None:
            self._end(requests, shares, None)
        else:  # one request may be at fault, or the outputs have no rows after all
            for request in requests:
                self._start_alone(request)


def _report(batch: _Batch, is_answered: bool) -> None:
    if batch.on_done is not None:
        batch.on_done(is_answered)
