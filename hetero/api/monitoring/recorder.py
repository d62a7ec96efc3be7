"""Passes finished requests to the metrics and the log."""

import asyncio
import logging
import time
from datetime import UTC, datetime

from hetero.api.access import HEALTH_CHECKS
from hetero.api.monitoring.logs import log_writer
from hetero.api.monitoring.request_stats import RequestStats
from hetero.api.request import Request

logger = logging.getLogger("hetero.requests")

_LEVEL_NAMES = {logging.DEBUG: "debug", logging.INFO: "info", logging.WARNING: "warning"}
_POLLED_PATHS = HEALTH_CHECKS | {"/metrics", "/status"}
_MOST_LOGGED_CHARACTERS = 256  # the log may have to hold very many lines


class Recorder:
    """Records together the requests that end in one pass of the event loop.

    That costs far less than recording each in the midst of its own work.
    """

    def __init__(self, stats: RequestStats) -> None:
        self._stats = stats
        self._finished: list[tuple[Request, int, float]] = []

    def add(self, request: Request, status: int) -> None:
        if not self._finished:
            asyncio.get_running_loop().call_soon(self._flush)
        self._finished.append((request, status, time.monotonic() - request.started))

    def _flush(self) -> None:
        finished, self._finished = self._finished, []
        for request, status, seconds in finished:
            pipeline = request.path_params.get("name", "")
            self._stats.count(request.method, request.route, pipeline, status, seconds)
        for request, status, seconds in finished:
            _log(request, status, seconds)


def _log(request: Request, status: int, seconds: float) -> None:
    """Straight into the log's queue: a `LogRecord` would add a fifth to a small request."""
    is_routine = request.path in _POLLED_PATHS and status == 200 and not request.has_clients_id
    level = logging.WARNING if status >= 500 else logging.DEBUG if is_routine else logging.INFO
    if not logger.isEnabledFor(level):
        return
    client = request.scope.get("client")
    event = {
        "time": datetime.now(UTC),
        "level": _LEVEL_NAMES[level],
        "logger": logger.name,
        "message": "request",
        "request_id": request.id,
        "method": request.method,
        "route": request.route,
        "path": request.path[:_MOST_LOGGED_CHARACTERS],
        "pipeline": request.path_params.get("name", "")[:_MOST_LOGGED_CHARACTERS],
        "status": status,
        "duration_ms": round(seconds * 1000, 3),
        "client": client and client[0],
    }
    log_writer.enqueue(event)
