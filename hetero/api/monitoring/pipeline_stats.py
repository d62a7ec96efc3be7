"""Asks the workers of every pipeline for their totals, which only a scrape or the page needs."""

import asyncio
from typing import NamedTuple

from hetero.runtime.statistics import Statistics
from hetero.service.served_pipeline import ServedPipeline
from hetero.service.service import Service


class Reading(NamedTuple):
    """`statistics` is None for a pipeline that could not start."""

    served: ServedPipeline
    statistics: Statistics | None


async def read_pipelines(service: Service) -> list[Reading]:
    return await asyncio.gather(*map(_read, service.pipelines.values()))


async def _read(served: ServedPipeline) -> Reading:
    return Reading(served, await served.statistics())
