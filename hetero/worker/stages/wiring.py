"""The part of a plan that one run uses: the modules that its results need, and their edges."""

from collections import defaultdict
from dataclasses import dataclass

from hetero.scheduler.plan import CALLER, Plan
from hetero.scheduler.shards import with_shards_as_modules
from hetero.spec import ModuleSpec, PipelineSpec, source_of


@dataclass(frozen=True, slots=True)
class Edge:
    """All that goes from one stage to another: one message forward, and one back."""

    source: int
    target: int
    references: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class StageWiring:
    """A stage, or the caller, as one run sees it. Edges are in plan order."""

    modules: tuple[ModuleSpec, ...]
    incoming: tuple[Edge, ...]
    outgoing: tuple[Edge, ...]


def wire(spec: PipelineSpec, plan: Plan, wanted: tuple[str, ...]) -> dict[int, StageWiring]:
    """By stage index, with the `CALLER`. Every stage here lies on a path from and to the caller.

    So the last message to reach the caller means that every stage is done, in either direction.
    """
    spec = with_shards_as_modules(spec)
    needed = spec.needed(wanted)
    stage_of = {name: stage.index for stage in plan.stages for name in stage.modules}
    modules: defaultdict[int, list[ModuleSpec]] = defaultdict(list)
    carried: defaultdict[tuple[int, int], dict[str, None]] = defaultdict(dict)

    def bring(reference: str, target: int) -> None:
        source = stage_of.get(source_of(reference), CALLER)
        if source != target:
            carried[source, target][reference] = None
        elif target == CALLER:  # an input that is also an output turns round in the first stage
            carried[CALLER, 0][reference] = carried[0, CALLER][reference] = None

    for module in spec.modules:
        if module.name in needed:
            modules[stage_of[module.name]].append(module)
            for reference in module.references:
                bring(reference, stage_of[module.name])
    for reference in wanted:
        bring(reference, CALLER)
    for stage in modules.keys() - {target for _, target in carried}:
        carried[CALLER, stage] = {}  # a stage that reads nothing must still be told to fire

    incoming: defaultdict[int, list[Edge]] = defaultdict(list)
    outgoing: defaultdict[int, list[Edge]] = defaultdict(list)
    for (source, target), references in sorted(carried.items()):
        edge = Edge(source, target, tuple(references))
        incoming[target].append(edge)
        outgoing[source].append(edge)
    return {
        stage: StageWiring(tuple(modules[stage]), tuple(edges), tuple(outgoing[stage]))
        for stage, edges in incoming.items()
    }


class Addresses:
    """Which actor computes a stage on a given route."""

    def __init__(self, plan: Plan) -> None:
        numbers = {worker.name: number for number, worker in enumerate(plan.workers)}
        self._worker_of = [numbers[stage.worker] for stage in plan.stages]
        self._replicas = [
            [replica.address for replica in worker.replicas] for worker in plan.workers
        ]

    def of(self, stage: int, route: tuple[int, ...]) -> str:
        worker = self._worker_of[stage]
        return self._replicas[worker][route[worker] if route else 0]

    def on(self, route: tuple[int, ...]) -> list[str]:
        """One actor of each worker."""
        return [
            addresses[route[worker] if route else 0]
            for worker, addresses in enumerate(self._replicas)
        ]
