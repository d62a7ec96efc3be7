"""`auto`: from a spec that leaves devices open to one that names them all."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from hetero.errors import PlacementError, SpecError
from hetero.scheduler.amounts import in_bytes
from hetero.scheduler.auto_parts import choose_places, rooms_for
from hetero.scheduler.capacities import capacities
from hetero.scheduler.choosing import choose, connected
from hetero.scheduler.costs import CPU, Edge, Problem, Unit, cost, crossing_seconds
from hetero.scheduler.footprints import Footprints
from hetero.scheduler.plan import Choice, Resources
from hetero.spec import ModuleSpec, PipelineSpec, WorkerSpec, source_of
from hetero.spec.device_maps import Whereabouts
from hetero.spec.fields import AUTO, HOST, device_of_place, is_auto_worker

_CROSSING_OVERHEAD_SECONDS = 50e-6  # it counts only beside measured times, which have their own
_UNKNOWN_VALUE_BYTES = 1024


@dataclass(frozen=True)
class Placed:
    """`spec` has no `auto` left. `seconds` is what the chooser expects a batch to cost."""

    spec: PipelineSpec
    choices: tuple[Choice, ...]
    seconds: float


def place_automatically(spec: PipelineSpec, footprints: Footprints, resources: Resources) -> Placed:
    of_parts: list[Choice] = []
    for name in [module.name for module in spec.modules if module.device_map == AUTO]:
        spec, own = _with_device_map(name, spec, footprints, resources)
        of_parts += own
    room = _room(spec, resources)
    kept = _kept_on_cpu(spec, footprints)
    problem = Problem(
        list(_units(spec, footprints, kept)),
        list(_edges(spec, footprints)),
        room,
        [*_ties(spec, kept), *footprints.shared_weights],
    )
    chosen = {choice.module: choice for choice in choose(problem, footprints.is_measured)}
    sizes = {unit.name: unit.bytes for unit in problem.units}
    check_fit_on_cpu({name: sizes[name] for name in kept}, room[CPU])
    chosen |= {name: Choice(name, CPU, sizes[name], reason) for name, reason in kept.items()}
    choices = tuple(chosen[module.name] for module in spec.modules if module.name in chosen)
    placed = {unit.name: unit.pinned or chosen[unit.name].device for unit in problem.units}
    return Placed(
        _with_devices(spec, placed, footprints), (*choices, *of_parts), cost(problem, placed)
    )


def most_rows(
    spec: PipelineSpec, placed: PipelineSpec, footprints: Footprints, resources: Resources
) -> float:
    """The largest batch whose activations leave room for what `auto` has put on each device."""
    devices = {module.name: module.device for module in placed.modules}
    held, activations = Counter[str](), Counter[str]()
    for unit in _units(spec, footprints, {}):
        held[unit.pinned or devices[unit.name]] += unit.bytes
    for name, device in devices.items():
        activations[device] += footprints.modules[name].activation_bytes
    chosen = {devices[module.name] for module in spec.modules if module.device == AUTO}
    growths = [
        (room - held[device]) / activations[device]
        for device, room in _room(spec, resources).items()
        if device in chosen and activations[device]
    ]
    return footprints.rows * (1 + min(growths, default=math.inf))


def _room(spec: PipelineSpec, resources: Resources) -> dict[str, float]:
    devices = {module.worker: module.device for module in spec.modules}
    on_gpus = (
        worker.replicas
        for name, worker in spec.workers.items()
        if device_of_place(devices.get(name, name)) != CPU
    )
    return capacities(spec.max_memory, resources, max(on_gpus, default=1))


def _with_device_map(
    name: str, spec: PipelineSpec, footprints: Footprints, resources: Resources
) -> tuple[PipelineSpec, list[Choice]]:
    """This module's map, for the room that declared modules and earlier maps leave."""
    (module,), own = (
        [other for other in spec.modules if other.name == name],
        footprints.modules[name],
    )
    if not own.is_known:
        raise SpecError.at(
            f"modules.{name}.device_map",
            "its size cannot be told without building it here; write the map yourself",
        )
    room = _room(spec, resources)
    if module.device not in (AUTO, *room):  # a GPU that `max_memory` is silent on
        free = _room(spec.model_copy(update={"max_memory": None}), resources)
        room |= {module.device: free["cuda"]} if "cuda" in free else {}
    beside = {other.name for other in spec.modules if other.worker == module.worker}
    total = own.lasting_bytes + own.activation_bytes
    settled = [other for other in spec.modules if other.device_map != AUTO]
    for unit in _units(spec.model_copy(update={"modules": settled}), footprints, {}):
        if unit.name in beside:
            total += unit.bytes
        elif unit.pinned in room:
            room[unit.pinned] -= unit.bytes
    device = module.device
    if device == AUTO:
        device = max(sorted(room.keys() - {CPU}), key=room.__getitem__, default=CPU)
    places, of_parts = choose_places(name, own.pieces, total, rooms_for(device, room, resources))

    staying = total - sum(piece.bytes for piece in own.pieces if piece.paths[0] in places)
    reason = f"{'the rest of it' if places else 'it'} needs {in_bytes(staying)}"
    if room.keys() == {CPU}:
        reason = "there is no GPU to plan for, by max_memory or else by the cluster"
    choices = [Choice(name, device, staying, reason)]
    choices += [replace(part, module=f"{name}.{part.module}") for part in of_parts]

    def placed(other: ModuleSpec) -> ModuleSpec:
        fields = {"device_map": places or None, "overlap": module.overlap and bool(places)}
        return other.model_copy(update={"device": device} | (fields if other is module else {}))

    modules = [placed(other) if other.name in beside else other for other in spec.modules]
    return spec.model_copy(update={"modules": modules}), choices


def _kept_on_cpu(spec: PipelineSpec, footprints: Footprints) -> dict[str, str]:
    """The `auto` modules that have no choice, each with the reason."""
    kept = {}
    for module in (module for module in spec.modules if module.device == AUTO):
        own = footprints.modules[module.name]
        if module.shards > 1:
            kept[module.name] = "its shards lie in CPU workers"
        elif module.device_map:
            kept[module.name] = "its device_map places its parts"
        elif own.needs_cpu:
            kept[module.name] = own.needs_cpu
        elif not own.is_known:
            kept[module.name] = "its size cannot be told without building it; a profile tells it"
    return kept


def check_fit_on_cpu(sizes: Mapping[str, int], capacity: float) -> None:
    if (total := sum(sizes.values())) > capacity:
        name = max(sizes, key=sizes.__getitem__)
        raise PlacementError(
            f"module '{name}' fits nowhere: it needs {in_bytes(sizes[name])}, and what must stay "
            f"on the CPU {in_bytes(total)} in all, but cpu has {in_bytes(capacity)}; make it "
            "smaller, raise max_memory, or add nodes",
            "max_memory",
        )


def _units(spec: PipelineSpec, footprints: Footprints, kept: Mapping[str, str]) -> Iterator[Unit]:
    for module in spec.modules:
        own = footprints.modules[module.name]
        pinned = CPU if module.name in kept else None if module.device == AUTO else module.device
        shares = own.divided(module.places)
        size = shares[Whereabouts()] + own.activation_bytes
        yield Unit(module.name, size, own.cpu_seconds, own.gpu_seconds, pinned)
        for place, part in module.part_workers.items():
            yield Unit(part, shares[Whereabouts(place)], 0.0, 0.0, device_of_place(place))
        if on_host := sum(size for where, size in shares.items() if where.is_on_host):
            yield Unit(f"{module.name}/{HOST}", on_host, 0.0, 0.0, CPU)


def _edges(spec: PipelineSpec, footprints: Footprints) -> Iterator[Edge]:
    """Inputs and outputs cross to and from the caller wherever a module is, so are left out."""
    overhead = _CROSSING_OVERHEAD_SECONDS * footprints.is_measured
    for module in spec.modules:
        for reference in dict.fromkeys(module.references):
            if (source := source_of(reference)) not in spec.inputs:
                size = footprints.value_bytes.get(reference, _UNKNOWN_VALUE_BYTES)
                estimate = overhead + crossing_seconds(size)
                yield Edge(
                    source, module.name, footprints.crossing_seconds.get(reference, estimate)
                )


def _ties(spec: PipelineSpec, kept: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """A named worker stays whole. A module with no device goes with its first input, if it can."""
    workers = {module.name: module.worker for module in spec.modules}
    first_on: dict[str, str] = {}
    for module in (module for module in spec.modules if module.device == AUTO):
        if not is_auto_worker(module.worker):
            yield first_on.setdefault(module.worker, module.name), module.name
        elif module.name not in kept:
            for source in map(source_of, module.references[:1]):
                if workers.get(source) == module.worker:
                    yield source, module.name


def _with_devices(
    spec: PipelineSpec, devices: Mapping[str, str], footprints: Footprints
) -> PipelineSpec:
    named = {
        module.name: module.worker for module in spec.modules if not is_auto_worker(module.worker)
    }
    # Modules that share a weight need one worker, and not only one device.
    for sharing in connected((module.name for module in spec.modules), footprints.shared_weights):
        if worker := next((named[name] for name in sharing if name in named), None):
            named = dict.fromkeys(sharing, worker) | named if len(sharing) > 1 else named

    def placed(module: ModuleSpec) -> ModuleSpec:
        device = devices[module.name]
        return module.model_copy(
            update={"device": device, "worker": named.get(module.name, device)}
        )

    modules = [placed(module) if module.device == AUTO else module for module in spec.modules]
    in_use = {place: device_of_place(place) for module in modules for place in module.part_workers}
    in_use |= {module.worker: module.device for module in modules}
    workers = {
        name: _for_device(worker, in_use[name])
        for name, worker in spec.workers.items()
        if name in in_use
    }
    return spec.model_copy(update={"modules": modules, "workers": workers})


def _for_device(worker: WorkerSpec, device: str) -> WorkerSpec:
    if device == CPU:
        return worker.model_copy(update={"gpus": None, "accelerator": None})
    return worker.model_copy(update={"gpus": worker.gpus or None})
