"""From a spec to a plan for the cluster as it is now."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hetero.modules import Blueprint
from hetero.modules.metrics import resolve_metric
from hetero.modules.row_notes import notes_from_spec
from hetero.pipeline.device_maps import check_device_maps
from hetero.pipeline.setup import PipelineSetup
from hetero.runtime.deployment import Deployment
from hetero.runtime.in_process import resources_of_process
from hetero.scheduler import Plan, Resources, schedule, worker_requests
from hetero.spec import PipelineSpec, load_spec

SpecSource = PipelineSpec | dict[str, Any] | str | Path


def plan(spec: SpecSource, *, address: str | None = None, in_process: bool = False) -> Plan:
    """Check a spec and say where it would run. No actor starts, and no embedded Ray."""
    spec = load_spec(spec)
    planned = schedule(spec, _resources(address, in_process))
    blueprint = checked_blueprint(spec)
    for name, metric in spec.metrics.items() if find_spec("torchmetrics") else ():
        resolve_metric(name, metric)
    return replace(planned, notes=notes_from_spec(blueprint))


def checked_blueprint(spec: PipelineSpec) -> Blueprint:
    blueprint = Blueprint(spec)
    blueprint.check()
    check_device_maps(blueprint)
    return blueprint


def _resources(address: str | None, in_process: bool) -> Resources:
    if in_process:
        return resources_of_process()
    from hetero.actors.cluster import current_resources  # which imports Ray

    return current_resources(address)


def deployment_of(setup: PipelineSetup) -> Deployment:
    spec = setup.spec
    label, requests = f"pipeline '{spec.name}'", worker_requests(spec)
    return Deployment(label, requests, spec.fallback, partial(schedule, spec), setup)
