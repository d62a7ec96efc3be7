"""Counts of the HTTP requests served, cheap enough to keep for every one."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPMethod
from itertools import groupby, repeat
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hetero.api.monitoring.logs import RequestEntry
from hetero.service.service import Service
from hetero.service.usage import Usage
from hetero.transport.meter import RECENT_SECONDS

LATENCY_BOUNDS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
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
    """The latencies are of those that succeeded. `errors` counts the others by status."""

    requests_per_second: float = 0.0
    median_seconds: float | None = None
    p99_seconds: float | None = None
    error_share: float | None = None
    errors: Counter[int] = field(default_factory=Counter)


class _Counts:
    def __init__(self) -> None:
        self.latencies: defaultdict[Series, Latencies] = defaultdict(Latencies)
        # When each ended, its seconds and its status.
        self.recent: deque[tuple[float, float, int]] = deque(maxlen=_MOST_RECENT_REQUESTS)


class RequestStats:
    """Latency histograms, for the event loop only. prometheus_client's own would take locks."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._of_no_pipeline = _Counts()
        self._by_usage: WeakKeyDictionary[Usage, _Counts] = WeakKeyDictionary()

    def count(self, entries: list[RequestEntry]) -> None:
        for (method, route, name, status), alike in groupby(entries, _LABELS):
            served = self._service.pipelines.get(name)
            counts = self._counts_of(served.usage) if served else self._of_no_pipeline
            # Entries come late, so some may be those of a deleted pipeline of this name.
            since = datetime.fromtimestamp(served.usage.created if served else 0, UTC)
            durations = [entry.duration_ms / 1000 for entry in alike if entry.time >= since]
            if not durations:
                continue
            method = method if method in _METHODS else "other"
            latencies = counts.latencies[Series(method, route, name if served else "", status)]
            for seconds in durations:
                latencies.counts[bisect_left(LATENCY_BOUNDS, seconds)] += 1
            latencies.seconds += sum(durations)
            if served and method == "POST":
                counts.recent += zip(repeat(time.monotonic()), durations, repeat(status))

    def latencies(self) -> dict[Series, Latencies]:
        latencies = dict(self._of_no_pipeline.latencies)
        for served in self._service.pipelines.values():
            latencies |= self._counts_of(served.usage).latencies
        return latencies

    def recent(self, usage: Usage) -> RecentRequests:
        """The requests to compute that ended in the last `RECENT_SECONDS`."""
        now = time.monotonic()
        requests = [
            ended for ended in self._counts_of(usage).recent if now - ended[0] < RECENT_SECONDS
        ]
        if not requests:
            return RecentRequests()
        span = now - requests[0][0] if len(requests) == _MOST_RECENT_REQUESTS else RECENT_SECONDS
        good = sorted(seconds for _, seconds, status in requests if status < 400)
        median, p99 = (good[int(len(good) * share)] if good else None for share in (0.5, 0.99))
        errors = Counter(status for _, _, status in requests if status >= 400)
        return RecentRequests(
            len(requests) / span, median, p99, errors.total() / len(requests), errors
        )

    def _counts_of(self, usage: Usage) -> _Counts:
        if usage not in self._by_usage:
            self._by_usage[usage] = _Counts()
        return self._by_usage[usage]
