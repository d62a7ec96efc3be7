"""Prometheus metrics. Those of pipelines are made at each scrape, from totals kept anyway."""

from bisect import bisect_left
from itertools import accumulate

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
from hetero.api.monitoring.status import PipelineStats, collect_pipeline_stats
from hetero.api.openapi import TEXT
from hetero.api.replies import Reply
from hetero.api.request import Request
from hetero.api.routing import Operation, Routes
from hetero.service.usage import FIRST_TOKEN_BOUNDS

BATCH_BOUNDS = tuple(2.0**power for power in range(13))

routes = Routes()


@routes.add("GET", "/metrics", Operation("monitoring", {"text/plain": {"schema": TEXT}}))
async def metrics(request: Request) -> Reply:
    """Requests, queues, batches, stages, links and workers, in Prometheus's text format."""
    pipelines = await collect_pipeline_stats(request.service)
    families = request.scope["app"].request_stats.collect()
    for families_of in (_pipelines, _batches, _tokens, _stages, _links, _workers):
        families += families_of(pipelines)
    families.append(CounterMetricFamily("hetero_log_lines_lost", "Never written.", log_writer.lost))
    families += PROCESS_COLLECTOR.collect()
    return Reply([generate_latest(_Scrape(families))], CONTENT_TYPE_PLAIN_0_0_4)


class _Scrape(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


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
        buckets = zip([*map(str, BATCH_BOUNDS), "+Inf"], accumulate(counts), strict=True)
        sizes.add_metric([served.name], list(buckets), all_rows)
    return [sizes]


def _tokens(pipelines: list[PipelineStats]) -> list[Metric]:
    labels = ["pipeline"]
    read = CounterMetricFamily("hetero_prompt_tokens", "Of chat requests.", labels=labels)
    made = CounterMetricFamily("hetero_generated_tokens", "For chat requests.", labels=labels)
    waits = HistogramMetricFamily(
        "hetero_time_to_first_token_seconds", "From a chat request's headers.", labels=labels
    )
    for served in (served for served, _ in pipelines if served.spec.task == "chat"):
        usage = served.usage
        read.add_metric([served.name], usage.prompt_tokens)
        made.add_metric([served.name], usage.generated_tokens)
        counts = accumulate(usage.first_tokens[bound] for bound in FIRST_TOKEN_BOUNDS)
        buckets = zip(map(floatToGoString, FIRST_TOKEN_BOUNDS), counts, strict=True)
        waits.add_metric([served.name], list(buckets), usage.first_token_seconds)
    return [read, made, waits]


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
