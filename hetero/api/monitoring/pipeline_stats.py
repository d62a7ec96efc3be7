"""Asks the workers of every pipeline for their totals, for /metrics and the status page."""

import asyncio
from typing import NamedTuple

from hetero.runtime.statistics import Statistics
from hetero.service.served_pipeline import ServedPipeline
from hetero.service.service import Service


class PipelineStats(NamedTuple):
    """`statistics` is None for a pipeline that could not start."""

    served: ServedPipeline
    statistics: Statistics | None


async def collect_pipeline_stats(service: Service) -> list[PipelineStats]:
    return await asyncio.gather(*map(_collect, service.pipelines.values()))


async def _collect(served: ServedPipeline) -> PipelineStats:
    return PipelineStats(served, await served.statistics())
