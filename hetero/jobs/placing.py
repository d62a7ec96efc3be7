"""Whether a cluster can hold several pipelines of one spec, and on which node each would be."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial

from hetero.actors.autoscaling import WaitLimits, wait_for_room
from hetero.actors.cluster import Connection, connect, current_resources, would_embed
from hetero.actors.pool import Pool
from hetero.errors import PlacementError
from hetero.modules import Blueprint
from hetero.modules.analysis.footprints import estimate_footprints
from hetero.pipeline.planning import Planner
from hetero.runtime.resources import find_resources, measure_memory
from hetero.scheduler import Plan, Resources, worker_requests
from hetero.scheduler.amounts import in_bytes
from hetero.scheduler.bundles import WHOLE, to_units
from hetero.scheduler.gpus import free_units
from hetero.scheduler.plan import Node
from hetero.spec import PipelineSpec

_FREED_SECONDS = 15.0  # for which a cluster may go on reserving room for a job that was killed
_PROCESS_BYTES = 150 << 20  # at least, of its own, once it has imported torch


class Placing:
    """`spec` has its devices chosen, so that all pipelines compute alike."""

    plan: Plan  # of one of them

    def __init__(self, spec: PipelineSpec, count: int, address: str | None) -> None:
        self._count, self._address = count, address
        self._planner = Planner(spec)
        if spec.has_auto:
            self._planner.choose_devices(find_resources(address, False, with_memory=True))
        self.spec = self._planner.spec
        if would_embed(address):  # which is slow to start
            self._homes(current_resources(address), count)

    @contextlib.contextmanager
    def pool(
        self, variables: Mapping[str, str], timeout: float, wait_for_nodes: float
    ) -> Iterator[Pool]:
        """It has a place for each pipeline's reader, on the node where its workers would be."""
        with connect(self._address) as connection:
            room = wait_for_nodes
            if not room and any(map(_is_in_use, (found := connection.resources()).nodes)):
                self._homes(replace(found, nodes=tuple(map(_idle, found.nodes))), self._count)
                room = _FREED_SECONDS
            limits, requests = WaitLimits(room, wait_for_nodes), worker_requests(self.spec)
            fit = partial(self._measured_homes, count=self._count)
            nodes = wait_for_room(
                connection, "the job", requests, self.spec.fallback, fit, limits, self._count
            )
            find_room = partial(self._room_for_one, connection)
            yield Pool(connection, nodes, find_room, variables, max(timeout, wait_for_nodes))

    def _room_for_one(self, connection: Connection) -> Node | None:
        with contextlib.suppress(PlacementError):
            return self._measured_homes(connection.resources(), 1)[0]
        return None

    def _measured_homes(self, resources: Resources, count: int) -> list[Node]:
        uses_gpu = self._planner.may_use_gpu
        return self._homes(measure_memory(resources) if uses_gpu else resources, count)

    def _homes(self, resources: Resources, count: int) -> list[Node]:
        """Each is planned on what the last has left, from the node that has most room for it."""
        nodes = {node.id: node for node in resources.nodes}
        homes: Counter[str] = Counter()
        memory: Counter[str] = Counter()
        found, full = [], ""
        for placed in range(count):
            first = max(nodes.values(), key=lambda node: node.free_cpus / (1 + homes[node.id]))
            left = replace(resources, nodes=tuple(nodes.values()), caller_node=first.id)
            try:
                self.plan = self._planner.schedule(left)
            except PlacementError as refusal:
                if not placed:
                    raise
                raise PlacementError(
                    f"--parallel {count}: the cluster has room for only {placed} of these "
                    f"pipelines, so pass --parallel {placed} or less; for the next, "
                    f"{full or refusal}",
                    refusal.field,
                ) from None
            for index, bundle in enumerate(self.plan.bundles):
                nodes[bundle.node] = self._without(nodes[bundle.node], index)
            home = max(self.plan.bundles, key=lambda bundle: (bundle.gpus, bundle.cpus)).node
            homes[home] += 1
            found.append(nodes[home])
            needed = self._host_bytes(home) if placed + 1 < count else Counter()
            memory += needed
            for name, size in needed.items():
                if 0 < nodes[name].memory < memory[name] + size:
                    nodes[name] = replace(nodes[name], free_cpus=0)
                    full = f"{nodes[name].host} lacks the {in_bytes(size)} of memory that it needs"
        return found

    def _host_bytes(self, home: str) -> Counter[str]:
        """By node, for the plan's processes and the weights that lie in them."""
        needed = Counter({home: _PROCESS_BYTES})
        for worker in self.plan.workers:
            weights = self._weight_bytes.get(worker.name, 0) if worker.device == "cpu" else 0
            for replica in worker.replicas:
                needed[replica.node] += _PROCESS_BYTES + weights
        return needed

    def _without(self, node: Node, index: int) -> Node:
        """What is left of a node beside this bundle of the plan. It takes the emptiest GPUs."""
        bundle = self.plan.bundles[index]
        node = replace(node, free_cpus=(to_units(node.free_cpus) - to_units(bundle.cpus)) / WHOLE)
        if not bundle.gpus:
            return node
        free, wanted = free_units(node), to_units(bundle.gpus)
        for gpu, units in enumerate(free):
            free[gpu], wanted = max(units - wanted, 0), max(wanted - units, 0)
        free += [0] * (int(node.gpus) - len(free))
        memory = sorted(node.gpu_memory, reverse=True)
        for worker in self.plan.workers if memory else ():
            copies = sum(replica.bundle == index for replica in worker.replicas)
            memory[0] = max(memory[0] - copies * self._weight_bytes.get(worker.name, 0), 0)
        usage = tuple(1 - units / WHOLE for units in free)
        return replace(node, free_gpus=sum(free) / WHOLE, gpu_usage=usage, gpu_memory=tuple(memory))

    @cached_property
    def _weight_bytes(self) -> dict[str, int]:
        served = self.spec.model_copy(update={"optimizer": None})
        by_worker = estimate_footprints(Blueprint(served)).by_worker(served)
        return {name: sum(held.on_device.values()) for name, held in by_worker.items()}


def _is_in_use(node: Node) -> bool:
    return node.free_cpus < node.cpus or node.free_gpus < node.gpus


def _idle(node: Node) -> Node:
    return replace(node, free_cpus=node.cpus, free_gpus=node.gpus, gpu_usage=())
