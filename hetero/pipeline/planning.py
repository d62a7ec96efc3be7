"""From a spec to a plan for the cluster as it is now."""

import math
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec

from hetero.errors import PlacementError
from hetero.modules import Blueprint
from hetero.modules.analysis.footprints import (
    check_quantizing,
    estimate_footprints,
    plan_generation,
)
from hetero.modules.rows.notes import notes_from_spec
from hetero.modules.training.metrics import resolve_metric
from hetero.pipeline.device_maps import check_device_maps
from hetero.pipeline.setup import PipelineSetup
from hetero.runtime.deployment import Deployment
from hetero.runtime.resources import find_resources, measure_memory
from hetero.scheduler import Plan, Resources, schedule, worker_requests
from hetero.scheduler.auto import Placed, most_rows, place_automatically
from hetero.scheduler.footprints import Footprints
from hetero.scheduler.profile import ProfileSource, load_profile
from hetero.spec import PipelineSpec, load_spec
from hetero.spec.fields import device_of_place
from hetero.spec.loading import SpecSource


def plan(
    spec: SpecSource,
    *,
    address: str | None = None,
    in_process: bool = False,
    profile: ProfileSource | None = None,
) -> Plan:
    """Check a spec and say where it would run. No actor starts, and no embedded Ray.

    With a `profile` from `hetero profile`, `device: auto` goes by measured times and sizes.
    """
    planner = Planner(spec, profile)
    resources = find_resources(address, in_process, planner.may_use_gpu)
    planner.choose_devices(resources)
    planned = planner.schedule(resources)
    blueprint = planner.checked_blueprint()
    for name, metric in planner.spec.metrics.items() if find_spec("torchmetrics") else ():
        resolve_metric(name, metric)
    return replace(planned, notes=planned.notes + notes_from_spec(blueprint))


class Planner:
    """Devices are chosen once, and then stay in `spec`, however often the workers are placed."""

    def __init__(
        self, spec: SpecSource, profile: ProfileSource | None = None, for_training: bool = False
    ) -> None:
        self.spec = load_spec(spec)
        self._for_training = for_training
        self._profile = None if profile is None else load_profile(profile, self.spec)
        self._placed: Placed | None = None

    @property
    def may_use_gpu(self) -> bool:
        places = (place for module in self.spec.modules for place in module.part_workers)
        return {*map(device_of_place, places), *(m.device for m in self.spec.modules)} != {"cpu"}

    def choose_devices(self, resources: Resources) -> Placed | None:
        """None if the spec has no `auto`. The resources' memory must have been measured."""
        if self.spec.has_auto:
            self._placed = place_automatically(self.spec, self._footprints, resources)
            self.spec = self._placed.spec
        return self._placed

    def most_rows(self, placed: PipelineSpec, resources: Resources) -> float:
        """Of a batch, for the `auto` modules to fit the devices that they have in `placed`."""
        if not self.spec.has_auto:
            return math.inf
        return most_rows(self.spec, placed, self._footprints, resources)

    def schedule(self, resources: Resources) -> Plan:
        choices = self._placed.choices if self._placed else ()
        planned, (caches, notes) = self._within_memory(resources), plan_generation(self.spec)
        return replace(planned, choices=choices, caches=caches, notes=planned.notes + notes)

    def checked_blueprint(self) -> Blueprint:
        blueprint = Blueprint(self.spec, self._blueprint.modules)
        blueprint.check()
        check_quantizing(blueprint)
        check_device_maps(blueprint)
        return blueprint

    def deployment(self, setup: PipelineSetup) -> Deployment:
        def schedule_now(resources: Resources) -> Plan:
            return self.schedule(measure_memory(resources) if self.may_use_gpu else resources)

        label, requests = f"pipeline '{self.spec.name}'", worker_requests(self.spec)
        return Deployment(label, requests, self.spec.fallback, schedule_now, setup)

    def _within_memory(self, resources: Resources) -> Plan:
        """With room to train, or else, since a spec that trains may only be served, with a note."""
        has_maps = any(module.device_map for module in self.spec.modules)
        if not (has_maps or any(node.gpu_memory for node in resources.nodes)):
            return schedule(self.spec, resources)  # sizes can take seconds to find
        try:
            return schedule(self.spec, resources, self._footprints.by_worker(self.spec))
        except PlacementError as refusal:
            if self._for_training or self.spec.optimizer is None:
                raise
            note = f"there is room for inference only: to train, {refusal}"
        served = self.spec.model_copy(update={"optimizer": None})
        held = estimate_footprints(Blueprint(served, self._blueprint.modules)).by_worker(served)
        return replace(schedule(self.spec, resources, held), notes=(note,))

    @cached_property
    def _blueprint(self) -> Blueprint:
        return Blueprint(self.spec)

    @cached_property
    def _footprints(self) -> Footprints:
        estimated = estimate_footprints(self._blueprint)
        if self._profile is None:
            return estimated
        return estimated.with_profile(self._profile, estimated.rows if self.spec.batching else 1)
