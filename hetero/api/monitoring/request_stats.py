"""Counts of HTTP requests: totals for Prometheus, and recent figures for the status page."""

import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from http import HTTPMethod
from typing import Any

import prometheus_client

from hetero.service.service import Service
from hetero.transport.meter import RECENT_SECONDS

LATENCY_BOUNDS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
_MOST_RECENT_REQUESTS = 4096
_LABELS = ("method", "route", "pipeline", "status")
_METHODS = frozenset(method.value for method in HTTPMethod)


@dataclass(frozen=True)
class RecentRequests:
    """The latencies are of those that succeeded. `errors` counts the others by status."""

    requests_per_second: float = 0.0
    median_seconds: float | None = None
    p99_seconds: float | None = None
    error_share: float | None = None
    errors: Counter[int] = field(default_factory=Counter)


class RequestStats:
    """Every label is from a fixed set or names a pipeline, so that clients cannot add series."""

    def __init__(self, service: Service) -> None:
        prometheus_client.disable_created_metrics()
        self._service = service
        self._requests = prometheus_client.Counter(
            "hetero_requests", "HTTP requests served.", _LABELS, registry=None
        )
        self._durations = prometheus_client.Histogram(
            "hetero_request_duration_seconds",
            "Latency, from headers in to body out.",
            _LABELS,
            buckets=LATENCY_BOUNDS,
            registry=None,
        )
        # Looking a series up by its labels costs more than counting in it.
        self._series: dict[tuple[str, str, str, int], tuple[Any, Any]] = {}
        # For each pipeline that has series: when each request ended, its seconds and its status.
        self._recent: dict[str, deque[tuple[float, float, int]]] = defaultdict(
            lambda: deque(maxlen=_MOST_RECENT_REQUESTS)
        )

    def count(self, method: str, route: str, pipeline: str, status: int, seconds: float) -> None:
        """A request that names a pipeline which is gone, as its DELETE does, removes its series."""
        if pipeline in self._service.pipelines:
            recent = self._recent[pipeline]
            if method == "POST":
                recent.append((time.monotonic(), seconds, status))
        else:
            self._forget(pipeline)
            pipeline = ""
        labels = method if method in _METHODS else "other", route, pipeline, status
        if labels not in self._series:
            self._series[labels] = self._requests.labels(*labels), self._durations.labels(*labels)
        requests, durations = self._series[labels]
        requests.inc()
        durations.observe(seconds)

    def collect(self) -> list[prometheus_client.Metric]:
        return [*self._requests.collect(), *self._durations.collect()]

    def recent(self, pipeline: str) -> RecentRequests:
        """The requests to compute that ended in the last `RECENT_SECONDS`."""
        now = time.monotonic()
        kept = self._recent.get(pipeline, ())
        requests = [request for request in kept if now - request[0] < RECENT_SECONDS]
        if not requests:
            return RecentRequests()
        span = now - requests[0][0] if len(requests) == _MOST_RECENT_REQUESTS else RECENT_SECONDS
        good = sorted(seconds for _, seconds, status in requests if status < 400)
        median, p99 = (good[int(len(good) * share)] if good else None for share in (0.5, 0.99))
        errors = Counter(status for _, _, status in requests if status >= 400)
        return RecentRequests(
            len(requests) / span, median, p99, errors.total() / len(requests), errors
        )

    def _forget(self, pipeline: str) -> None:
        if self._recent.pop(pipeline, None) is not None:
            self._series.clear()
            self._requests.remove_by_labels({"pipeline": pipeline})
            self._durations.remove_by_labels({"pipeline": pipeline})
