"""From a spec to a plan for the cluster as it is now."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hetero.actors.cluster import current_resources
from hetero.modules import Blueprint
from hetero.modules.metrics import resolve_metric
from hetero.modules.row_notes import notes_from_spec
from hetero.runtime.placement import Deployment
from hetero.scheduler import Plan, schedule, worker_requests
from hetero.spec import PipelineSpec, load_spec
from hetero.worker.setup import PipelineSetup

SpecSource = PipelineSpec | dict[str, Any] | str | Path


def plan(spec: SpecSource, *, address: str | None = None) -> Plan:
    """Check a spec and say where it would run. No actor starts, and no embedded Ray."""
    spec = load_spec(spec)
    planned = schedule(spec, current_resources(address))
    blueprint = Blueprint(spec)
    blueprint.check()
    for name, metric in spec.metrics.items() if find_spec("torchmetrics") else ():
        resolve_metric(name, metric)
    return replace(planned, notes=notes_from_spec(blueprint))


def deployment_of(setup: PipelineSetup) -> Deployment:
    spec = setup.spec
    label, requests = f"pipeline '{spec.name}'", worker_requests(spec)
    return Deployment(label, requests, spec.fallback, partial(schedule, spec), setup)
