"""The middleware that gives each request an id, then counts it and logs it."""

import itertools
import re
import secrets
import time
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hetero.api.access import HEALTH_CHECKS
from hetero.api.observe.logs import current_request_id, request_log
from hetero.api.observe.traffic import Traffic

_ID_HEADER = b"x-request-id"
_WELL_FORMED_ID = re.compile(rb"[!-~]{1,128}")
_METHODS = frozenset(method.value for method in HTTPMethod)
_POLLED_PATHS = HEALTH_CHECKS | {"/metrics", "/status"}


class Observer:
    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        self._app = app
        self._traffic = traffic
        self._id_pattern = secrets.token_hex(4).encode() + b"-%08x"
        self._numbers = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        given_id = _given_id(scope)
        request_id = given_id or self._id_pattern % next(self._numbers)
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
            seconds = time.perf_counter() - started
            method, path, route = scope["method"], scope["path"], scope.get("route")
            self._traffic.count(
                method if method in _METHODS else "other",
                route.path if route else "unmatched",
                scope.get("path_params", {}).get("name", ""),
                status,
                seconds,
            )
            is_routine = path in _POLLED_PATHS and status == 200 and not given_id
            request_log.add(method, path, status, seconds, scope.get("client"), is_routine)


def _given_id(scope: Scope) -> bytes | None:
    for name, value in scope["headers"]:
        if name == _ID_HEADER and _WELL_FORMED_ID.fullmatch(value):
            return value
    return None
