"""Counts of the HTTP requests served, cheap enough to keep for every one."""

import time
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
from http import HTTPMethod
from itertools import groupby, repeat
from operator import attrgetter
from typing import NamedTuple

from hetero.api.monitoring.logs import RequestEntry
from hetero.service.service import Service

LATENCY_BOUNDS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
RECENT_SECONDS = 10.0
_MOST_RECENT_REQUESTS = 4096
_LABELS = attrgetter("method", "route", "pipeline", "status")
_METHODS = frozenset(method.value for method in HTTPMethod)


class Series(NamedTuple):
    """Every label is from a fixed set or names a pipeline, so that clients cannot add series."""

    method: str
    route: str
    pipeline: str
    status: int


@dataclass(slots=True)
class Latencies:
    """`counts` has an entry for each of `LATENCY_BOUNDS`, and one for what is slower."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    seconds: float = 0.0


@dataclass(frozen=True)
class RecentRequests:
    requests_per_second: float
    median_seconds: float
    p99_seconds: float


class RequestStats:
    """Latency histograms, for the event loop only. prometheus_client's own would take locks."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._latencies: dict[tuple[str, str, str, int], Latencies] = {}
        self._recent: dict[str, deque[tuple[float, float]]] = {}

    def count(self, entries: list[RequestEntry]) -> None:
        for (method, route, name, status), alike in groupby(entries, _LABELS):
            pipeline = name if name in self._service.pipelines else ""
            labels = method if method in _METHODS else "other", route, pipeline, status
            if (latencies := self._latencies.get(labels)) is None:
                self._forget_deleted_pipelines()
                latencies = self._latencies[labels] = Latencies()
            durations = [entry.duration_ms / 1000 for entry in alike]
            for seconds in durations:
                latencies.counts[bisect_left(LATENCY_BOUNDS, seconds)] += 1
            latencies.seconds += sum(durations)
            if pipeline and method == "POST":
                if pipeline not in self._recent:
                    self._recent[pipeline] = deque(maxlen=_MOST_RECENT_REQUESTS)
                self._recent[pipeline] += zip(repeat(time.monotonic()), durations)

    def latencies(self) -> dict[Series, Latencies]:
        self._forget_deleted_pipelines()
        return {Series(*labels): latencies for labels, latencies in self._latencies.items()}

    def recent(self, pipeline: str) -> RecentRequests | None:
        """The requests that computed in the last `RECENT_SECONDS`, or None if there were none."""
        now = time.monotonic()
        requests = self._recent.get(pipeline, deque())
        durations = sorted(seconds for end, seconds in requests if now - end < RECENT_SECONDS)
        if not durations:
            return None
        overflowed = len(durations) == _MOST_RECENT_REQUESTS
        span = now - requests[0][0] if overflowed else RECENT_SECONDS
        median, p99 = (durations[int(len(durations) * share)] for share in (0.5, 0.99))
        return RecentRequests(len(durations) / span, median, p99)

    def _forget_deleted_pipelines(self) -> None:
        kept = {"", *self._service.pipelines}
        self._recent = {name: recent for name, recent in self._recent.items() if name in kept}
        self._latencies = {
            labels: latencies
            for labels, latencies in self._latencies.items()
            if Series(*labels).pipeline in kept
        }
