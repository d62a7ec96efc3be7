"""Prometheus metrics, put together at each scrape from totals that are kept anyway."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from hetero.api.monitoring.logs import log_writer
from hetero.api.monitoring.pipeline_stats import PipelineStats, collect_pipeline_stats
from hetero.api.monitoring.request_stats import LATENCY_BOUNDS, RequestStats, Series
from hetero.api.openapi import ACCESS_ERRORS, TEXT, operation
from hetero.api.routing import StrictRoute, service_of

BATCH_BOUNDS = tuple(2**power for power in range(13))

router = APIRouter(route_class=StrictRoute, tags=["monitoring"])


@router.get(
    "/metrics",
    response_class=PlainTextResponse,
    openapi_extra=operation({"text/plain": {"schema": TEXT}}, *ACCESS_ERRORS),
)
async def metrics(request: Request) -> Response:
    """Requests, queues, batches, stages, links and workers, in Prometheus's text format."""
    request.app.state.recorder.flush()
    scrape = _Scrape(
        request.app.state.request_stats, await collect_pipeline_stats(service_of(request))
    )
    return Response(generate_latest(scrape), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Scrape(Collector):
    def __init__(self, request_stats: RequestStats, pipelines: list[PipelineStats]) -> None:
        self._request_stats = request_stats
        self._pipeline_stats = pipelines

    def collect(self) -> Iterator[Metric]:
        yield from _requests(self._request_stats)
        for families in (_pipelines, _batches, _stages, _links, _workers):
            yield from families(self._pipeline_stats)
        yield CounterMetricFamily("hetero_log_lines_lost", "Never written.", log_writer.lost)
        yield from PROCESS_COLLECTOR.collect()


def _requests(request_stats: RequestStats) -> list[Metric]:
    labels = Series._fields
    requests = CounterMetricFamily("hetero_requests", "HTTP requests served.", labels=labels)
    durations = HistogramMetricFamily(
        "hetero_request_duration_seconds", "Latency, from headers in to body out.", labels=labels
    )
    for series, latencies in request_stats.latencies().items():
        values = list(map(str, series))
        requests.add_metric(values, sum(latencies.counts))
        durations.add_metric(values, _buckets(LATENCY_BOUNDS, latencies.counts), latencies.seconds)
    return [requests, durations]


def _pipelines(pipelines: list[PipelineStats]) -> list[Metric]:
    labels = ["pipeline"]
    ready = GaugeMetricFamily("hetero_pipeline_ready", "1 if it is ready.", labels=labels)
    queue = GaugeMetricFamily("hetero_queue_length", "Requests waiting or running.", labels=labels)
    step = GaugeMetricFamily("hetero_training_step", "Training steps applied.", labels=labels)
    for served, _ in pipelines:
        ready.add_metric([served.name], served.state == "ready")
        queue.add_metric([served.name], served.queue_length)
        if served.step is not None:
            step.add_metric([served.name], served.step)
    return [ready, queue, step]


def _batches(pipelines: list[PipelineStats]) -> list[Metric]:
    sizes = HistogramMetricFamily(
        "hetero_batch_size", "Rows in each successful run, after merging.", labels=["pipeline"]
    )
    for served, _ in pipelines:
        counts, all_rows = [0] * (len(BATCH_BOUNDS) + 1), 0
        for rows, runs in served.usage.batches.items():
            counts[bisect_left(BATCH_BOUNDS, rows)] += runs
            all_rows += rows * runs
        sizes.add_metric([served.name], _buckets(BATCH_BOUNDS, counts), all_rows)
    return [sizes]


def _stages(pipelines: list[PipelineStats]) -> list[Metric]:
    labels = ["pipeline", "stage", "worker"]
    calls = CounterMetricFamily("hetero_stage_calls", "Forwards and backwards.", labels=labels)
    seconds = CounterMetricFamily("hetero_stage_compute_seconds", "Compute time.", labels=labels)
    for served, statistics in pipelines:
        for index, totals in statistics.stages.items() if statistics else ():
            worker = served.require_pipeline().plan.stages[index].worker
            calls.add_metric([served.name, str(index), worker], totals.calls)
            seconds.add_metric([served.name, str(index), worker], totals.seconds)
    return [calls, seconds]


def _links(pipelines: list[PipelineStats]) -> list[Metric]:
    labels = ["pipeline", "source", "target", "kind"]
    messages = CounterMetricFamily("hetero_link_messages", "Messages sent.", labels=labels)
    sent = CounterMetricFamily("hetero_link_bytes", "Bytes sent.", labels=labels)
    seconds = CounterMetricFamily("hetero_link_seconds", "The sender's time.", labels=labels)
    for served, statistics in pipelines:
        for (source, target), totals in statistics.links.items() if statistics else ():
            values = [served.name, source, target, totals.kind]
            messages.add_metric(values, totals.messages)
            sent.add_metric(values, totals.bytes)
            seconds.add_metric(values, totals.seconds)
    return [messages, sent, seconds]


def _workers(pipelines: list[PipelineStats]) -> list[Metric]:
    memory = GaugeMetricFamily(
        "hetero_worker_memory_bytes", "Resident memory.", labels=["pipeline", "worker"]
    )
    restarts = CounterMetricFamily(
        "hetero_restarts", "Recoveries from a lost worker.", labels=["pipeline"]
    )
    for served, statistics in pipelines:
        if statistics:
            restarts.add_metric([served.name], statistics.restarts)
            for address, size in statistics.memory.items():
                memory.add_metric([served.name, address], size)
    return [memory, restarts]


def _buckets(bounds: Sequence[float], counts: Sequence[int]) -> list[tuple[str, float]]:
    return list(zip([*map(floatToGoString, bounds), "+Inf"], accumulate(counts), strict=True))
