"""Each request gets an id, and is then counted and logged."""

import itertools
import re
import secrets
import time
from collections.abc import Iterable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hetero.api.access import HEALTH_CHECKS
from hetero.api.observe.logs import Entry, current_request_id, entry_for, request_log
from hetero.api.observe.traffic import Traffic

_ID_HEADER = b"x-request-id"
_WELL_FORMED_ID = re.compile(rb"[!-~]{1,128}")
_POLLED_PATHS = HEALTH_CHECKS | {"/metrics", "/status"}


class Ledger:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        pattern = secrets.token_hex(4).encode() + b"-%08x"
        self.new_id = map(pattern.__mod__, itertools.count(1)).__next__

    def record(self, entries: list[Entry]) -> None:
        self._traffic.count(entries)
        request_log.add(entries)


class Observer:
    """ASGI middleware that keeps the ledger."""

    def __init__(self, app: ASGIApp, ledger: Ledger) -> None:
        self._app = app
        self._ledger = ledger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        given = given_id(scope["headers"])
        request_id = given or self._ledger.new_id()
        # Left set, so that the traceback that uvicorn logs for this task carries it too.
        current_request_id.set(request_id.decode())
        status = 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_ID_HEADER, request_id)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            path, route = scope["path"], scope.get("route")
            entry = entry_for(
                request_id,
                scope["method"],
                route.path if route else "unmatched",
                path,
                scope.get("path_params", {}).get("name", ""),
                status,
                time.perf_counter() - started,
                scope.get("client"),
                is_routine=path in _POLLED_PATHS and status == 200 and not given,
            )
            self._ledger.record([entry])


def given_id(headers: Iterable[tuple[bytes, bytes]]) -> bytes | None:
    for name, value in headers:
        if name == _ID_HEADER and _WELL_FORMED_ID.fullmatch(value):
            return value
    return None
