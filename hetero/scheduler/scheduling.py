"""From a spec to a plan: fuse modules into stages, place the workers, and list what crosses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hetero.scheduler.bundles import WorkerRequest
from hetero.scheduler.casts import Casts
from hetero.scheduler.footprints import Held
from hetero.scheduler.placement import place
from hetero.scheduler.plan import CALLER, Crossing, LinkKind, Plan, Resources, Stage, Worker
from hetero.scheduler.shards import whole_name, with_shards_as_modules
from hetero.spec import ModuleSpec, PipelineSpec, WorkerSpec, source_of
from hetero.spec.fields import device_of_place

# A value, with the stage that sends it and the stage that receives it.
Edge = tuple[str, int, int]


def schedule(
    spec: PipelineSpec, resources: Resources, held: Mapping[str, Held] | None = None
) -> Plan:
    """The plan for a spec with no `auto` left on this cluster, or a `PlacementError`.

    `held` has each worker's bytes, for which its GPU and its node must have room.
    """
    spec = with_shards_as_modules(spec)
    stages = _fuse(spec)
    edges = _edges(spec, stages)
    neighbours = [
        (stages[source].worker, stages[target].worker)
        for _, source, target in edges
        if CALLER not in (source, target) and stages[source].worker != stages[target].worker
    ]
    neighbours += [
        (module.worker, part) for module in spec.modules for part in module.part_workers.values()
    ]
    requests = [
        replace(worker, held=own.on_device, on_host=own.on_host)
        if (own := (held or {}).get(worker.name))
        else worker
        for worker in worker_requests(spec)
    ]
    workers, bundles = place(requests, resources, fallback=spec.fallback, neighbours=neighbours)
    by_name = {worker.name: worker for worker in workers}
    worker_of = {stage.index: by_name[stage.worker] for stage in stages}
    casts = Casts(spec)
    crossings = tuple(
        Crossing(
            value=value,
            source=source,
            target=target,
            link=_link(worker_of.get(source), worker_of.get(target), resources),
            cast=casts.describe(value, consumers),
        )
        for (value, source, target), consumers in edges.items()
    )
    return Plan(spec.name, workers, stages, crossings, bundles)


def worker_requests(spec: PipelineSpec) -> list[WorkerRequest]:
    """What each worker asks for, in the order in which modules first name them."""
    modules_of = defaultdict(list)
    for module in with_shards_as_modules(spec).modules:
        modules_of[module.worker].append(module)
    default = WorkerSpec()
    sharded = {module.worker for module in spec.modules if module.shards > 1}
    requests = [
        WorkerRequest(
            name,
            modules[0].device,
            tuple(dict.fromkeys(whole_name(module.name) for module in modules)),
            **dict(spec.workers.get(whole_name(name), default)),
            spread=whole_name(name) if whole_name(name) in sharded else None,
        )
        for name, modules in modules_of.items()
    ]
    return requests + [part for module in spec.modules for part in _requests_of_parts(spec, module)]


def _requests_of_parts(spec: PipelineSpec, module: ModuleSpec) -> Iterator[WorkerRequest]:
    """Each reserves what its device's worker would, and has a replica for each of its caller's."""
    replicas = spec.workers.get(module.worker, WorkerSpec()).replicas
    for target, name in module.part_workers.items():
        keys = [key for key, value in module.places.items() if value == target]
        device = device_of_place(target)
        settings = spec.workers.get(target) or spec.workers.get(device, WorkerSpec())
        asked = settings.model_copy(update={"replicas": replicas})
        yield WorkerRequest(
            name,
            device,
            tuple(f"{module.name}.{key}".removesuffix(".") for key in keys),
            **dict(asked),
            part_of=module.worker,
        )


def _fuse(spec: PipelineSpec) -> tuple[Stage, ...]:
    """Depth rises on each edge that changes worker, so fusing by depth cannot make a cycle."""
    placed: dict[str, tuple[int, str]] = {}
    members = defaultdict(list)
    for module in spec.modules:
        sources = [placed[name] for name in map(source_of, module.references) if name in placed]
        depth = max((depth + (worker != module.worker) for depth, worker in sources), default=0)
        placed[module.name] = depth, module.worker
        members[depth, module.worker].append(module.name)
    by_depth = sorted(members, key=lambda key: key[0])
    return tuple(
        Stage(index, worker, depth, tuple(members[depth, worker]))
        for index, (depth, worker) in enumerate(by_depth)
    )


def _edges(
    spec: PipelineSpec, stages: Sequence[Stage]
) -> Mapping[Edge, Sequence[ModuleSpec | None]]:
    """Each value that leaves a stage or the caller, with its consumers (None for the caller)."""
    stage_of = {name: stage.index for stage in stages for name in stage.modules}
    modules = {module.name: module for module in spec.modules}
    uses: list[tuple[str, int, ModuleSpec | None]] = [
        (reference, stage, modules[name])
        for name, stage in stage_of.items()
        for reference in modules[name].references
    ]
    uses += [(reference, CALLER, None) for reference in (*spec.outputs, *spec.loss)]
    edges = defaultdict(list)
    for reference, target, consumer in uses:
        source = stage_of.get(source_of(reference), CALLER)
        if source != target:
            edges[reference, source, target].append(consumer)
    return edges


def _link(source: Worker | None, target: Worker | None, resources: Resources) -> LinkKind | None:
    """The slower link, if replicas on several nodes use both."""
    if source is target:
        return None
    nodes: set[str | None] = set()
    for worker in (source, target):
        nodes.update(
            [replica.node for replica in worker.replicas] if worker else [resources.caller_node]
        )
    one = nodes.pop()
    return resources.link_between(one, nodes.pop() if nodes else one)
