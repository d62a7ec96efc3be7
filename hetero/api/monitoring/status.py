"""What the workers report of each pipeline, and what the status page shows of it."""

import asyncio
from dataclasses import dataclass
from itertools import product

from hetero.api.monitoring.request_stats import RecentRequests, RequestStats
from hetero.runtime.statistics import LinkTotals, Statistics
from hetero.scheduler import to_svg
from hetero.scheduler.plan import CALLER, Plan
from hetero.service.served_pipeline import ServedPipeline
from hetero.service.service import Service
from hetero.transport.meter import RECENT_SECONDS
from hetero.transport.transport import CALLER_ADDRESS

PipelineStats = tuple[ServedPipeline, Statistics | None]
"""A pipeline that could not start has no statistics."""


async def collect_pipeline_stats(service: Service) -> list[PipelineStats]:
    pipelines = list(service.pipelines.values())
    statistics = await asyncio.gather(*(served.statistics() for served in pipelines))
    return list(zip(pipelines, statistics, strict=True))


@dataclass(frozen=True)
class PipelineStatus:
    """Copied on the event loop, for a thread to draw. Only a pipeline that started has a `plan`."""

    name: str
    state: str
    failure: str | None
    step: int | None
    queue_length: int
    mean_batch: float | None
    recent: RecentRequests
    plan: Plan | None
    statistics: Statistics | None
    tokens_per_second: float | None = None  # only with `task: chat`
    first_token_seconds: float | None = None

    def timings(self) -> dict[int, float]:
        """For each stage that has run lately, the mean seconds of those calls."""
        stages = self.statistics.stages if self.statistics else {}
        return {index: mean for index, totals in stages.items() if (mean := totals.recent.mean)}

    def links(self) -> list[tuple[str, str, LinkTotals]]:
        """The links that carry the plan's values, in its order. The others carry control calls."""
        if self.plan is None or self.statistics is None:
            return []
        replicas = {worker.name: worker.replicas for worker in self.plan.workers}
        addresses = {CALLER: [CALLER_ADDRESS]} | {
            stage.index: [replica.address for replica in replicas[stage.worker]]
            for stage in self.plan.stages
        }
        ends = dict.fromkeys(
            pair
            for crossing in self.plan.crossings
            for pair in product(addresses[crossing.source], addresses[crossing.target])
        )
        for part in (worker for worker in self.plan.workers if worker.part_of):
            for own, caller in zip(part.replicas, replicas[part.part_of or ""], strict=True):
                ends[caller.address, own.address] = ends[own.address, caller.address] = None
        totals = self.statistics.links
        return [(*pair, totals[pair]) for pair in ends if pair in totals and totals[pair].messages]

    def drawing(self) -> str:
        return to_svg(self.plan, self.timings(), narrow=True) if self.plan else ""


def status_of_pipeline(stats: PipelineStats, request_stats: RequestStats) -> PipelineStatus:
    served, statistics = stats
    tokens_per_second = served.usage.recent_tokens.tally().total / RECENT_SECONDS
    return PipelineStatus(
        name=served.name,
        state=served.state,
        failure=served.failure,
        step=served.step,
        queue_length=served.queue_length,
        mean_batch=served.usage.recent_batches.tally().mean,
        recent=request_stats.recent(served.name),
        plan=None if served.pipeline is None else served.pipeline.plan,
        statistics=statistics,
        tokens_per_second=tokens_per_second if served.spec.task == "chat" else None,
        first_token_seconds=served.usage.recent_first_tokens.tally().mean,
    )


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    if seconds < 1e-5:
        return "<0.01 ms"
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"
