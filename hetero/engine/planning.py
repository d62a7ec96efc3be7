"""From a spec to a plan for the cluster as it is now."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from hetero.actors.cluster import Connection, current_resources
from hetero.errors import PlacementError
from hetero.modules import Blueprint
from hetero.scheduler import Plan, schedule
from hetero.spec import PipelineSpec, load_spec

SpecSource = PipelineSpec | dict[str, Any] | str | Path

_SETTLE_SECONDS = 1.0  # Ray's view of free resources lags behind what has just been released


def plan(spec: SpecSource, *, address: str | None = None) -> Plan:
    """Check a spec and say where it would run. No actor starts, and no embedded Ray."""
    spec = load_spec(spec)
    planned = schedule(spec, current_resources(address))
    Blueprint(spec).check()
    return planned


def plan_when_it_fits(
    spec: PipelineSpec, connection: Connection, shared_memory: bool, wait_seconds: float
) -> Plan:
    give_up = time.monotonic() + max(wait_seconds, _SETTLE_SECONDS)
    while True:
        resources = connection.resources()
        try:
            return schedule(
                spec, resources if shared_memory else replace(resources, shared_memory=False)
            )
        except PlacementError:
            if time.monotonic() > give_up:
                raise
        time.sleep(0.25)
