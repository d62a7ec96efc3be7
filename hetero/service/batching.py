"""Dynamic batching: merge the requests that arrive while an earlier batch runs."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hetero.data.batches import join_rows, split_rows
from hetero.data.padding import guess_lengths
from hetero.errors import DeadlineError, UnavailableError
from hetero.modules.hf.answers import Piece
from hetero.pipeline.running.inference import NO_EXTRAS, Extras
from hetero.runtime.runs import Deadline, Ending
from hetero.service.merging import MergeValidator
from hetero.service.request_queue import Inference, RequestQueue
from hetero.service.signatures import RequestSignature, Values
from hetero.worker.compile_time import CompileTime

_TIMER_STEP_SECONDS = 0.001
_LATENESS_SECONDS = 0.05  # by which a deadline may be overrun, to save a timer for each request
_IDLE_QUEUES = 64  # that are kept for what they have measured


@dataclass(slots=True)
class _Batch:
    requests: list[Inference]
    queue: RequestQueue | None = None  # None for a request that runs alone
    rows: int = 0
    stop: Callable[[], None] | None = None  # set while it runs
    times: list[float] = field(default_factory=list)  # when it started, was sent and came back
    timers: Sequence[asyncio.TimerHandle] = ()
    on_done: Callable[[bool], None] = lambda succeeded: None


Execute = Callable[[Values, Inference, Ending], Callable[[], None]]
"""Starts a run, given its inputs and its newest request. Returns a function that cancels it."""
CountRun = Callable[..., None]
"""Is told of each run that answered its requests, as `Usage.record_run` is."""


class Batcher:
    """Merges requests with the same `merge_key`, runs them as one, and splits the outputs.

    A batch starts when it is full, when its oldest request has waited `max_wait`, or when nothing
    is running and a turn of the event loop brings no new request. But once enough batches run to
    keep every worker busy, only a full one does: the rest would only wait at the workers, while
    here they can still find better companions. If a merged run fails, its requests run again one
    by one, so that only the one at fault gets the error.
    """

    def __init__(
        self,
        execute: Execute,
        count_run: CountRun,
        max_rows: int,
        max_wait: float,
        max_bytes: int,
        deadline: float,
        replicas: Sequence[int] = (1,),
        compile_time: CompileTime | None = None,
    ) -> None:
        """`replicas` has a number for each of the pipeline's workers."""
        self._execute = execute
        self._count_run = count_run
        self._max_rows = max_rows
        self._max_wait = max_wait
        self._new_queue = partial(RequestQueue, max_rows, max_bytes, max(replicas))
        self._enough_batches = sum(replicas) + 1
        self._deadline = deadline
        self._compile_time = compile_time
        self._queues: dict[Hashable, RequestQueue] = {}
        self._waiting: dict[RequestQueue, None] = {}  # those that hold requests
        self._running = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._is_watching_arrivals = False
        self._arrivals = 0

    async def run(
        self,
        inputs: Values,
        signature: RequestSignature,
        started: float,
        extras: Extras = NO_EXTRAS,
        on_piece: Callable[[Piece], None] | None = None,
    ) -> Values:
        """The outputs for a validated request. If this is cancelled, so is the request."""
        answer = asyncio.get_running_loop().create_future()
        request = Inference(answer, started, inputs, signature, extras=extras, on_piece=on_piece)
        try:
            self._add(request)
            return await request.answer
        except asyncio.CancelledError:
            self._withdraw(request)
            raise
        finally:  # A cycle, through its batch or its error, would keep large inputs in memory.
            request.batch = None
            del request, answer

    def _add(self, request: Inference) -> None:
        signature = request.signature
        key, validator = signature.merge_key, signature.validator
        if key is None or (validator and validator.verdict.mixing):
            self._start_alone(request)
            return
        queue = self._queues.get(key) or self._add_queue(key)
        if list in map(type, request.inputs.values()):
            request.length = max(guess_lengths(request.inputs), default=0)
        queue.add(request)
        self._arrivals += 1
        if queue not in self._waiting:
            self._waiting[queue] = None
            self._review_at(request.started + self._max_wait)
            if not self._running:
                self._watch_arrivals()
        if queue.is_full:
            self._start_from(queue)

    def _withdraw(self, request: Inference) -> None:
        queue = self._queues.get(request.signature.merge_key)
        if request.batch is not None:
            self._stop_if_unwanted(request.batch)
        elif queue is not None and request in queue.requests:
            self._take(queue, [request])

    def _stop_if_unwanted(self, batch: _Batch) -> None:
        """Cancel a running batch if the callers of all its requests have left."""
        if batch.stop is not None and all(request.answer.done() for request in batch.requests):
            batch.stop()
            self._release(batch)
            batch.on_done(False)

    def _add_queue(self, key: Hashable) -> RequestQueue:
        idle = [old for old, queue in self._queues.items() if not (queue.requests or queue.running)]
        for old in idle[:-_IDLE_QUEUES]:
            del self._queues[old]
        queue = self._queues[key] = self._new_queue()
        return queue

    def _start_alone(self, request: Inference) -> None:
        if not request.answer.done():
            self._start(_Batch([request]))

    def _start_for_trial(self, batch: _Batch, validator: MergeValidator) -> None:
        """Run the requests one by one, and then hand those that succeeded to the validator."""
        answered: list[Values] = []
        running = set(batch.requests)

        def on_done(request: Inference, is_answered: bool) -> None:
            running.remove(request)
            if is_answered:
                answered.append(request.inputs)
            if not running:
                validator.start_trial(answered)

        for request in batch.requests:
            rows = request.signature.rows
            self._start(_Batch([request], batch.queue, rows, on_done=partial(on_done, request)))

    def _start_from(self, queue: RequestQueue, is_hurried: bool = False) -> None:
        """Start the batches that need wait no longer. With `is_hurried`, none waits for more."""
        while queue.requests:
            waited = time.monotonic() - queue.requests[0].started + _TIMER_STEP_SECONDS
            is_saturated = queue.running >= self._enough_batches
            patience = self._deadline if is_saturated else 0 if is_hurried else self._max_wait
            requests = queue.choose() if queue.is_full or waited > patience else []
            rows = sum([request.signature.rows for request in requests])
            if not requests or (is_saturated and rows < self._max_rows and waited <= patience):
                self._review_at(queue.requests[0].started + patience)
                return
            self._take(queue, requests)
            self._start(_Batch(requests, queue, rows))

    def _take(self, queue: RequestQueue, requests: list[Inference]) -> None:
        queue.remove(requests)
        if not queue.requests:
            del self._waiting[queue]

    def _start_all(self, is_hurried: bool = True) -> None:
        for queue in list(self._waiting):
            self._start_from(queue, is_hurried)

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

    def _review_at(self, due: float) -> None:
        """One timer serves all queues, since setting and cancelling one is costly."""
        if due < self._timer_due:
            if self._timer is not None:
                self._timer.cancel()
            seconds = max(due - time.monotonic(), _TIMER_STEP_SECONDS)
            self._timer = asyncio.get_running_loop().call_later(seconds, self._review)
            self._timer_due = due

    def _review(self) -> None:
        self._timer, self._timer_due = None, math.inf
        self._start_all(is_hurried=False)

    def _start(self, batch: _Batch) -> None:
        requests = batch.requests
        for request in requests:
            request.batch = batch
        batch.times.append(time.monotonic())
        is_merged, validator = len(requests) > 1, requests[0].signature.validator
        try:
            parts = [request.inputs for request in requests]
            inputs = join_rows(parts) if is_merged else parts[0]
            if is_merged and validator and not validator.allows(inputs, batch.rows):
                self._start_for_trial(batch, validator)
                return
            batch.stop = self._execute(inputs, requests[-1], partial(self._finish, batch))
        except Exception as error:
            self._distribute(batch, None, error)
        else:
            batch.times.append(time.monotonic())
            if batch.queue is not None:
                self._running += 1
                batch.queue.running += 1
            if requests[-1].started - requests[0].started > _LATENESS_SECONDS:
                self._set_deadline_timers(batch)

    def _set_deadline_timers(self, batch: _Batch) -> None:
        """A run lasts until its newest request's deadline, so older ones must leave it sooner."""
        loop, now = asyncio.get_running_loop(), time.monotonic()
        batch.timers = [
            loop.call_later(request.started + self._deadline - now, self._expire, request)
            for request in batch.requests[:-1]
            if request.on_piece is None  # its deadline is for each token
        ]

    def _expire(self, request: Inference) -> None:
        if request.answer.done():
            return
        deadline = Deadline(self._deadline, request.started, self._compile_time)
        if deadline.has_passed:
            request.answer.set_exception(deadline.missed("the workers computed"))
            self._withdraw(request)
        else:
            asyncio.get_running_loop().call_later(deadline.next_look, self._expire, request)

    def _release(self, batch: _Batch) -> None:
        """The batch runs no more, so those that wait may start."""
        batch.stop = None
        for timer in batch.timers:
            timer.cancel()
        if batch.queue is None:
            return
        self._running -= 1
        batch.queue.running -= 1
        if sum([queue.rows for queue in self._waiting]) >= batch.rows:
            self._start_all()  # now, so that the workers compute while we answer
        elif self._waiting:
            self._start_from(batch.queue)
            self._watch_arrivals()  # the clients being answered may send again at once, and join

    def _finish(self, batch: _Batch, outputs: Values | None, error: BaseException | None) -> None:
        batch.times.append(time.monotonic())
        if batch.queue is not None and error is None:
            longest = max([request.length for request in batch.requests])
            batch.queue.record_run(batch.rows * longest, batch.times[0], batch.times[-1])
        self._release(batch)
        self._distribute(batch, outputs, error)

    def _distribute(self, batch: _Batch, outputs: Any, error: BaseException | None) -> None:
        """Give each request its rows of the outputs, or the error, or a run of its own."""
        requests = batch.requests
        sizes = [request.signature.rows for request in requests]
        shares = None
        if error is None:
            shares = [outputs] if len(requests) == 1 else split_rows(outputs, sizes)
        if shares is not None:
            now, waits = time.monotonic(), []
            for request, share in zip(requests, shares, strict=True):
                if not request.answer.done():
                    request.answer.set_result(share)
                    waits.append(now - request.started)
            self._count_run(sum(sizes), len(waits), sum(waits), *batch.times, now)
        elif error and (len(requests) == 1 or isinstance(error, DeadlineError | UnavailableError)):
            for request in requests:
                if not request.answer.done():
                    request.answer.set_exception(error)
        else:  # one request may be at fault, or the outputs have no rows after all
            for request in requests:
                self._start_alone(request)
        batch.on_done(error is None)
