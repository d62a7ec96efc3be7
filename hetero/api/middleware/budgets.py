"""Bounds on the bytes that all requests hold together."""

import threading
from collections import defaultdict

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from hetero.errors import QueueFullError
from hetero.service.settings import SMALL_BYTES, Settings

_RESERVED = "hetero.reserved"


class Budget:
    """A limit on the bytes held for one purpose. Any thread may use it."""

    def __init__(self, most: int, contents: str) -> None:
        self._most = most
        self._held = 0
        self._lock = threading.Lock()
        self._refusal = (
            f"the server holds as many bytes of {contents} as it may; "
            "try again shortly, or raise HETERO_MAX_BUFFERED_BYTES"
        )

    def take(self, size: int, *, room: int) -> None:
        """Count `size` more bytes, if at least `room` are free. With no `room`, it never fails."""
        with self._lock:
            if room and self._held + room > self._most:
                raise QueueFullError(self._refusal)
            self._held += size

    def release(self, size: int) -> None:
        with self._lock:
            self._held -= size


class Budgets:
    """Separate budgets, so that clients that do not read cannot keep others from sending."""

    def __init__(self, settings: Settings) -> None:
        most = settings.max_buffered_bytes
        self.bodies = Budget(max(most, settings.max_body_bytes), "requests")
        self.answers = Budget(most, "answers that are not yet read")
        self.files = Budget(max(most, settings.max_weight_bytes), "weights on their way in or out")


def budgets_of(request: Request) -> Budgets:
    return request.app.state.budgets


def reserve(request: Request, budget: Budget, size: int, *, room: int = 1) -> None:
    """Count bytes against a budget until the request ends. Raises unless `room` bytes are free.

    By default one free byte is enough, so that a value larger than the whole budget can be served.
    """
    budget.take(size, room=room)
    request.scope[_RESERVED][budget] += size


def reserve_answer(request: Request, size: int) -> None:
    """A small answer is never refused, since a connection holds few of them at a time."""
    if size > SMALL_BYTES:
        reserve(request, budgets_of(request).answers, size)


class BudgetMiddleware:
    """ASGI middleware that releases what a request has reserved, however it ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reserved: dict[Budget, int] = defaultdict(int)
        scope[_RESERVED] = reserved
        try:
            await self._app(scope, receive, send)
        finally:
            for budget, size in reserved.items():
                budget.release(size)
