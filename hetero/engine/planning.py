"""From a spec to a plan for the cluster as it is now."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hetero.actors.cluster import Connection, current_resources, would_embed
from hetero.actors.waiting import Patience, wait_for_room
from hetero.modules import Blueprint
from hetero.modules.row_notes import notes_from_spec
from hetero.scheduler import Plan, Resources, schedule, worker_requests
from hetero.spec import PipelineSpec, load_spec

SpecSource = PipelineSpec | dict[str, Any] | str | Path


def plan(spec: SpecSource, *, address: str | None = None) -> Plan:
    """Check a spec and say where it would run. No actor starts, and no embedded Ray."""
    spec = load_spec(spec)
    planned = schedule(spec, current_resources(address))
    blueprint = Blueprint(spec)
    blueprint.check()
    return replace(planned, notes=notes_from_spec(blueprint))


def check_fits_here(spec: PipelineSpec, address: str | None) -> None:
    """Refuse at once what an embedded Ray would have no room for, since it is slow to start."""
    if would_embed(address):
        schedule(spec, current_resources(address))


def plan_when_it_fits(
    spec: PipelineSpec, connection: Connection, shared_memory: bool, patience: Patience
) -> Plan:
    def fit(resources: Resources) -> Plan:
        return schedule(
            spec, resources if shared_memory else replace(resources, shared_memory=False)
        )

    owner = f"pipeline '{spec.name}'"
    return wait_for_room(connection, owner, worker_requests(spec), spec.fallback, fit, patience)
