"""One request: what the client sent, the service that answers it, and the bytes that it holds."""

import asyncio
import itertools
import re
import secrets
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from hetero.api.budgets import Budget, Budgets
from hetero.service.served_pipeline import ServedPipeline
from hetero.service.service import Service
from hetero.service.settings import SMALL_BYTES

T = TypeVar("T")

ID_HEADER = b"x-request-id"

# Keys in a request's scope, by which its connection tells it what ASGI has no cheap way to tell.
BODY_ERROR = "hetero.body_error"  # the connection has given up waiting for the body
CLIENT_LEFT = "hetero.client_left"
TASK_TO_CANCEL = "hetero.task_to_cancel"  # when the client leaves

_WELL_FORMED_ID = re.compile(rb"[!-~]{1,128}")
_ID_PREFIX = secrets.token_hex(4)
_id_numbers = itertools.count(1)


class Request:
    """The router sets `route`, the pattern that the path matched, and `path_params` and `query`."""

    def __init__(self, scope: Scope, receive: Receive, service: Service, budgets: Budgets) -> None:
        self.started = time.monotonic()
        self.scope = scope
        self.receive = receive
        self.service = service
        self.budgets = budgets
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.route = "unmatched"
        self.path_params: dict[str, str] = {}
        self.query: dict[str, Any] = {}
        given = self.headers.get(ID_HEADER, b"")
        self.has_clients_id = bool(given and _WELL_FORMED_ID.fullmatch(given))
        self.id = given.decode() if self.has_clients_id else f"{_ID_PREFIX}-{next(_id_numbers):08x}"
        self._reserved: dict[Budget, int] = {}

    def header(self, name: bytes) -> str:
        """By its name in lower case. It is empty if the client did not send it."""
        return self.headers[name].decode("latin-1") if name in self.headers else ""

    def pipeline(self) -> ServedPipeline:
        """The one that the path names. Ask again after any wait: it may have been replaced."""
        return self.service.get(self.path_params["name"])

    def reserve(self, budget: Budget, size: int, *, room: int = 1) -> None:
        """Count bytes against a budget until `release_all`. Raises unless `room` are free.

        By default one free byte is enough, so that a value over the whole budget can be served.
        """
        budget.take(size, room=room)
        self._reserved[budget] = self._reserved.get(budget, 0) + size

    def reserve_answer(self, size: int, *, room: int = 1) -> None:
        """A small answer is never refused, since a connection holds few of them at a time."""
        if size > SMALL_BYTES:
            self.reserve(self.budgets.answers, size, room=room)

    def release_all(self) -> None:
        while self._reserved:
            budget, size = self._reserved.popitem()
            budget.release(size)

    async def unless_client_leaves(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, and cancel it if the client hangs up."""
        if CLIENT_LEFT in self.scope:
            work.close()
            raise ClientDisconnect
        task = self.scope[TASK_TO_CANCEL] = asyncio.current_task()
        try:
            return await work
        except asyncio.CancelledError:
            if CLIENT_LEFT in self.scope and task is not None and task.uncancel() == 0:
                raise ClientDisconnect from None
            raise
        finally:
            del self.scope[TASK_TO_CANCEL]
