"""The calls to workers that still await their answers."""

import time
from typing import NamedTuple

from hetero.errors import DeadlineError, HeteroError
from hetero.runtime.runs import Ending
from hetero.transport.messages import Failure, Reply
from hetero.transport.transport import Message


class _Call(NamedTuple):
    address: str
    made: float
    on_end: Ending


class PendingCalls:
    """Whoever takes a call out of the table ends it, so each is ended once."""

    def __init__(self) -> None:
        self._calls: dict[int, _Call] = {}
        self._last_answers: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, id: int, address: str, on_end: Ending) -> None:
        self._calls[id] = _Call(address, time.monotonic(), on_end)

    def discard(self, id: int) -> None:
        self._calls.pop(id, None)

    def answer(self, message: Message) -> bool:
        """False if the message answers no call."""
        header, payload = message
        call = self._calls.pop(header.id, None) if isinstance(header, Reply | Failure) else None
        if call is None:
            return False
        self._last_answers[call.address] = time.monotonic()
        try:
            if isinstance(header, Failure):
                raise header.error()
            result = payload.unpack()  # which may import a class that only the worker has
        except Exception as error:
            call.on_end(None, error.with_traceback(None))
        else:
            call.on_end(result, None)
        return True

    def fail(self, error: HeteroError, only: str | None = None) -> None:
        """Fail the calls to one address, or all."""
        for id, call in list(self._calls.items()):
            if only in (None, call.address) and self._calls.pop(id, None) is not None:
                call.on_end(None, error.again())

    def expire(self, seconds: float) -> None:
        """Fail each call whose worker has answered none for this long, though it seems well."""
        long_ago = time.monotonic() - seconds
        for id, (address, made, on_end) in list(self._calls.items()):
            is_late = max(made, self._last_answers.get(address, made)) < long_ago
            if is_late and self._calls.pop(id, None) is not None:
                message = f"worker '{address}' did not answer a call in {seconds:g} s; call again"
                on_end(None, DeadlineError(message))
