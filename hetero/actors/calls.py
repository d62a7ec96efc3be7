"""The calls to workers that still await their answers."""

from concurrent.futures import Future
from typing import Any

from hetero.actors.exchange import Message
from hetero.errors import HeteroError
from hetero.wire.messages import Failure, Reply


class PendingCalls:
    """Whoever takes a call out of the table settles it, so each is settled once."""

    def __init__(self) -> None:
        self._calls: dict[int, tuple[str, Future[Any]]] = {}

    def add(self, id: int, address: str) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls[id] = address, future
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
        _, future = call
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
        for id, (address, future) in list(self._calls.items()):
            if only in (None, address) and self._calls.pop(id, None) is not None:
                future.set_exception(error.again())
