"""Each request gets an id, and is then counted and logged."""

import re
import time
from collections.abc import Iterable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hetero.api.middleware.access import HEALTH_CHECKS
from hetero.api.monitoring.logs import current_request_id
from hetero.api.monitoring.recorder import RequestLabels, RequestRecorder

_ID_HEADER = b"x-request-id"
_WELL_FORMED_ID = re.compile(rb"[!-~]{1,128}")
_POLLED_PATHS = HEALTH_CHECKS | {"/metrics", "/status"}
_MOST_LOGGED_CHARACTERS = 256  # the log may have to hold very many lines


class RecordingMiddleware:
    """ASGI middleware. It sets X-Request-Id on the response, and records the request at its end."""

    def __init__(self, app: ASGIApp, recorder: RequestRecorder) -> None:
        self._app = app
        self._recorder = recorder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.monotonic()
        given = client_request_id(scope["headers"])
        request_id = given or self._recorder.new_id()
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
            labels = RequestLabels(
                scope["method"],
                route.path if route else "unmatched",
                path[:_MOST_LOGGED_CHARACTERS],
                scope.get("path_params", {}).get("name", "")[:_MOST_LOGGED_CHARACTERS],
                is_routine=path in _POLLED_PATHS and status == 200 and not given,
            )
            ended, client = time.monotonic(), scope.get("client")
            self._recorder.record((labels, request_id, status, started, ended, client))


def client_request_id(headers: Iterable[tuple[bytes, bytes]]) -> bytes | None:
    """The X-Request-Id that the client sent, if it is fit for a log."""
    for name, value in headers:
        if name == _ID_HEADER and _WELL_FORMED_ID.fullmatch(value):
            return value
    return None
