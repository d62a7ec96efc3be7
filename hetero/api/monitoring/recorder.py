"""The requests that have ended, on their way to the metrics and the log."""

import asyncio
import itertools
import secrets
import time
from datetime import UTC, datetime

from msgspec import Struct

from hetero.api.monitoring.logs import Entry, request_log
from hetero.api.monitoring.request_stats import RequestStats

_SETTLING_SECONDS = 0.05


class Target(Struct, frozen=True, gc=False):
    method: str
    route: str
    path: str
    pipeline: str
    is_routine: bool = False  # such as a health check that passed: logged at debug level


Note = tuple[Target, bytes, int, float, float, tuple[str, int] | None]
"""With the request's id, status, start and end by `time.monotonic()`, and its client."""


class RequestRecorder:
    """Notes are counted and logged many at a time, which is far cheaper than one by one."""

    def __init__(self, request_stats: RequestStats) -> None:
        self._request_stats = request_stats
        self._notes: list[Note] = []
        self._is_timing = False
        pattern = secrets.token_hex(4).encode() + b"-%08x"
        self.new_id = map(pattern.__mod__, itertools.count(1)).__next__

    def note(self, note: Note) -> None:
        if not self._is_timing:
            self._is_timing = True
            asyncio.get_running_loop().call_later(_SETTLING_SECONDS, self._settle_in_time)
        self._notes.append(note)

    def settle(self) -> None:
        notes, self._notes = self._notes, []
        to_wall_clock = time.time() - time.monotonic()
        entries = [
            Entry(
                datetime.fromtimestamp(ended + to_wall_clock, UTC),
                "warning" if status >= 500 else "debug" if target.is_routine else "info",
                "hetero.requests",
                "request",
                request_id.decode(),
                target.method,
                target.route,
                target.path,
                target.pipeline,
                status,
                int((ended - started) * 1e6) / 1000,
                client and client[0],
            )
            for target, request_id, status, started, ended, client in notes
        ]
        self._request_stats.count(entries)
        request_log.add(entries)

    def _settle_in_time(self) -> None:
        self._is_timing = False
        self.settle()
