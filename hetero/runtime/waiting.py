"""Every run and call ends by a callback. A thread, a future or an event loop waits for that."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from hetero.runtime.dispatcher import Dispatcher
from hetero.runtime.inbox import Inbox
from hetero.runtime.runs import Ending, Run

Result = TypeVar("Result")

_LOAN_SECONDS = 0.05  # between checks whether an event loop still needs the inbox


class Waiter(Generic[Result]):
    """For a thread that blocks. An interrupt has `withdraw` called with the `work`."""

    _result: Any = None
    _error: BaseException | None = None

    def __init__(self, inbox: Inbox, withdraw: Callable[[Any], object], work: Run | int) -> None:
        self._inbox = inbox
        self._withdraw = withdraw
        self._work = work
        self._pending = threading.Lock()
        self._pending.acquire()

    def end(self, result: Any, error: BaseException | None) -> None:
        self._result, self._error = result, error
        self._pending.release()

    def wait(self) -> Result:
        """Call it once."""
        try:
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False):  # what it reads may be for another thread
                    self._inbox.wait_for(self._pending)
            else:
                self._inbox.wait_for(self._pending)
        except BaseException:
            self._withdraw(self._work)
            raise
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = None  # else it, its traceback and the caller's frames form a cycle


class RunFuture(Future[Any]):
    """Cancelling it withdraws the run.

    Its callbacks run on a thread of their own, since the inbox's reader must never wait.
    """

    def __init__(self, dispatcher: Dispatcher, run: Run) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._run = run
        self._callbacks: Future[None] | None = None
        super().add_done_callback(RunFuture._on_done)  # type: ignore[arg-type]

    def submit(self) -> None:
        inbox = self._dispatcher.workers.inbox
        try:
            inbox.add_waiter(self)
            self._dispatcher.submit(self._run, self._end)
        except BaseException:
            inbox.remove_waiter(self)
            raise

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        with self._condition:
            if not self.done():
                self._callbacks = self._callbacks or Future()
                self._callbacks.add_done_callback(lambda _: fn(self))
                return
        super().add_done_callback(fn)

    def _end(self, result: Any, error: BaseException | None) -> None:
        try:
            if error is None:
                self.set_result(result)
            else:
                self.set_exception(error)
        except InvalidStateError:  # it was cancelled at the last moment
            return

    def _on_done(self) -> None:
        self._dispatcher.workers.inbox.remove_waiter(self)
        if self.cancelled():
            self._dispatcher.withdraw(self._run)
        callbacks, self._callbacks = self._callbacks, None
        if callbacks is not None:
            try:
                threading.Thread(target=callbacks.set_result, args=[None], daemon=True).start()
            except RuntimeError:  # out of threads, and whoever waits for a callback must not hang
                callbacks.set_result(None)


class LoopWaiter:
    """Starts runs from one event loop, which reads the inbox for as long as any is under way."""

    _loop: asyncio.AbstractEventLoop
    _thread: int

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._workers = dispatcher.workers
        self._endings: dict[Run, Ending] = {}
        self._watched: int | None = None

    def submit(self, run: Run, on_end: Ending) -> None:
        """`on_end` and any `on_pieces` are called on the loop, and never before this returns."""
        if not self._endings:
            self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        if run.on_pieces is not None:
            run.on_pieces = partial(self._call_soon, run.on_pieces)
        self._dispatcher.submit(run, partial(self._call_soon, self._end, run))
        self._endings[run] = on_end
        if self._watched is None and self._workers.inbox.borrow():
            self._start_reading()
        self._workers.inbox.add_waiter(run)
        self._workers.work()

    def withdraw(self, run: Run) -> None:
        """`on_end` will not be called."""
        self._endings.pop(run, None)
        self._workers.inbox.remove_waiter(run)
        self._dispatcher.withdraw(run)

    def _call_soon(self, function: Callable[..., None], *arguments: Any) -> None:
        if threading.get_ident() == self._thread:
            self._loop.call_soon(function, *arguments)
        else:
            with suppress(RuntimeError):  # the loop is closed, so nobody waits
                self._loop.call_soon_threadsafe(function, *arguments)

    def _end(self, run: Run, result: Any, error: BaseException | None) -> None:
        self._workers.inbox.remove_waiter(run)
        if (on_end := self._endings.pop(run, None)) is not None:
            on_end(result, error)

    def _start_reading(self) -> None:
        try:  # a copy, since the inbox may close its own while the loop still watches it
            self._watched = os.dup(self._workers.inbox.descriptor)
        except OSError:  # clients hold every descriptor, so the inbox's own thread must do
            self._workers.inbox.give_back()
            return
        self._loop.add_reader(self._watched, self._workers.inbox.read_for_others)
        self._loop.call_later(_LOAN_SECONDS, self._give_back_if_idle)

    def _give_back_if_idle(self) -> None:
        if self._endings:
            self._loop.call_later(_LOAN_SECONDS, self._give_back_if_idle)
            return
        assert self._watched is not None
        self._loop.remove_reader(self._watched)
        os.close(self._watched)
        self._watched = None
        self._workers.inbox.give_back()
