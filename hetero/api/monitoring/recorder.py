"""Passes finished requests to the metrics and the log."""

import asyncio
import itertools
import secrets
import time
from datetime import UTC, datetime

from msgspec import Struct

from hetero.api.monitoring.logs import RequestEntry, log_writer
from hetero.api.monitoring.request_stats import RequestStats

_FLUSH_SECONDS = 0.05


class RequestLabels(Struct, frozen=True, gc=False):
    """`route` is the template that matched, such as `/v1/pipelines/{name}/run`."""

    method: str
    route: str
    path: str
    pipeline: str
    is_routine: bool = False  # such as a health check that passed: logged at debug level


FinishedRequest = tuple[RequestLabels, bytes, int, float, float, tuple[str, int] | None]
"""The labels, id, status, start and end by `time.monotonic()`, and the client's address."""


class RequestRecorder:
    """Buffers requests for a moment: counting and logging many at once is far cheaper.

    Use it on the event loop only. `new_id` gives an id for a request whose client sent none.
    """

    def __init__(self, request_stats: RequestStats) -> None:
        self._request_stats = request_stats
        self._buffer: list[FinishedRequest] = []
        self._has_timer = False
        pattern = secrets.token_hex(4).encode() + b"-%08x"
        self.new_id = map(pattern.__mod__, itertools.count(1)).__next__

    def record(self, request: FinishedRequest) -> None:
        if not self._has_timer:
            self._has_timer = True
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._flush_on_timer)
        self._buffer.append(request)

    def flush(self) -> None:
        """Count and log what is buffered. Call it before reading the metrics."""
        requests, self._buffer = self._buffer, []
        to_wall_clock = time.time() - time.monotonic()
        entries = [
            RequestEntry(
                datetime.fromtimestamp(ended + to_wall_clock, UTC),
                "warning" if status >= 500 else "debug" if labels.is_routine else "info",
                "hetero.requests",
                "request",
                request_id.decode(),
                labels.method,
                labels.route,
                labels.path,
                labels.pipeline,
                status,
                int((ended - started) * 1e6) / 1000,
                client and client[0],
            )
            for labels, request_id, status, started, ended, client in requests
        ]
        self._request_stats.count(entries)
        log_writer.add(entries)

    def _flush_on_timer(self) -> None:
        self._has_timer = False
        self.flush()
