"""The calls to workers that still await their answers."""

import time

from hetero.errors import DeadlineError, HeteroError
from hetero.runtime.runs import Ending
from hetero.transport.messages import Failure, Reply
from hetero.transport.values import FlatValue
from hetero.worker.compile_time import CompileTime


class PendingCalls:
    """Whoever takes a call out of the table ends it, so each is ended once, with no lock."""

    def __init__(self) -> None:
        self._calls: dict[int, tuple[str, float, Ending]] = {}  # to whom, when, and who waits
        self._last_answers: dict[str, float] = {}

    def add(self, id: int, address: str, on_end: Ending) -> None:
        self._calls[id] = address, time.monotonic(), on_end

    def discard(self, id: int) -> bool:
        """False if it has ended already."""
        return self._calls.pop(id, None) is not None

    def answer(self, header: Reply | Failure, payload: FlatValue) -> bool:
        """False if the message answers no call."""
        if (call := self._calls.pop(header.id, None)) is None:
            return False
        address, _, on_end = call
        self._last_answers[address] = time.monotonic()
        try:
            if type(header) is Failure:
                raise header.error()
            result = payload.unpack()  # which may import a class that only the worker has
        except Exception as error:
            on_end(None, error.with_traceback(None))
        else:
            on_end(result, None)
        return True

    def fail(self, error: HeteroError, only: str | None = None) -> None:
        """Fail the calls to one address, or all."""
        for id, (address, _, on_end) in list(self._calls.items()):
            if only in (None, address) and self.discard(id):
                on_end(None, error.again())

    def expire(self, seconds: float, compile_time: CompileTime) -> None:
        """Fail each call whose worker has answered none for this long, though it seems well."""
        long_ago = time.monotonic() - seconds
        for id, (address, made, on_end) in list(self._calls.items()):
            heard = max(made, self._last_answers.get(address, made))
            if heard + compile_time.since(heard) < long_ago and self.discard(id):
                message = f"worker '{address}' did not answer a call in {seconds:g} s; call again"
                on_end(None, DeadlineError(message))
