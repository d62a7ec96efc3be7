"""The calls to workers that still await their answers."""

import time
from concurrent.futures import Future
from typing import Any

from hetero.actors.exchange import Message
from hetero.errors import DeadlineError, HeteroError
from hetero.wire.messages import Failure, Reply


class PendingCalls:
    """Whoever takes a call out of the table settles it, so each is settled once."""

    def __init__(self) -> None:
        self._calls: dict[int, tuple[str, float, Future[Any]]] = {}  # with when each was made
        self._last_answers: dict[str, float] = {}

    def add(self, id: int, address: str) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls[id] = address, time.monotonic(), future
        return future

    def discard(self, id: int) -> None:
        self._calls.pop(id, None)

    def answer(self, message: Message) -> bool:
        """False if the message answers no call."""
        header, parcel = message
        if not isinstance(header, Reply | Failure) or not (
            call := self._calls.pop(header.id, None)
        ):
            return False
        address, _, future = call
        self._last_answers[address] = time.monotonic()
        if isinstance(header, Failure):
            future.set_exception(header.error())
            return True
        try:
            future.set_result(parcel.unpack())
        except Exception as error:  # unpacking may import a class that only the worker has
            future.set_exception(error)
        return True

    def fail(self, error: HeteroError, only: str | None = None) -> None:
        """Fail the calls to one address, or all."""
        for id, (address, _, future) in list(self._calls.items()):
            if only in (None, address) and self._calls.pop(id, None) is not None:
                future.set_exception(error.again())

    def expire(self, seconds: float) -> None:
        """Fail each call whose worker has answered none for this long, though it seems well."""
        long_ago = time.monotonic() - seconds
        for id, (address, made, future) in list(self._calls.items()):
            is_late = max(made, self._last_answers.get(address, made)) < long_ago
            if is_late and self._calls.pop(id, None) is not None:
                message = f"worker '{address}' did not answer a call in {seconds:g} s; call again"
                future.set_exception(DeadlineError(message))
