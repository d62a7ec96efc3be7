"""Chooses a node for each bundle, in time that grows with bundles plus nodes, not their product."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence

from hetero.scheduler.bundles import WHOLE, BundleRequest, to_units
from hetero.scheduler.gpus import free_units
from hetero.scheduler.plan import Node, Resources


class NoRoom(Exception):
    """No node is left for this bundle."""

    def __init__(self, bundle: BundleRequest) -> None:
        self.bundle = bundle


def matches(node: Node, selector: Mapping[str, str]) -> bool:
    return all(node.labels.get(label) == value for label, value in selector.items())


class _Room:
    """What is still free on a node."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.cpus = to_units(node.free_cpus)
        self.gpus = free_units(node)  # the emptiest first
        self.gpu_memory = sorted(node.gpu_memory)
        self.memory = node.memory or math.inf

    @property
    def most_of_one_gpu(self) -> int:
        return self.gpus[0] if self.gpus else 0

    def fits(self, bundle: BundleRequest) -> bool:
        has_gpu = bundle.gpus <= max(self.gpus.count(WHOLE) * WHOLE, self.most_of_one_gpu)
        if bundle.gpu_bytes and self.node.gpu_memory:
            has_gpu = has_gpu and bundle.gpu_bytes <= max(self.gpu_memory, default=0)
        has_room = bundle.cpus <= self.cpus and bundle.host_bytes <= self.memory
        return has_room and has_gpu and matches(self.node, bundle.selector)

    def take(self, bundle: BundleRequest) -> None:
        self.cpus -= bundle.cpus
        self.memory -= bundle.host_bytes
        if bundle.gpu_bytes and self.gpu_memory:  # two bundles are meant for two GPUs
            del self.gpu_memory[bisect_left(self.gpu_memory, bundle.gpu_bytes)]
        if bundle.gpus >= WHOLE:
            del self.gpus[: bundle.gpus // WHOLE]
        elif bundle.gpus:
            self.gpus[0] -= bundle.gpus
            self.gpus.sort(reverse=True)


class _Rooms:
    """Every node's room, in order of preference."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._all = [_Room(node) for node in nodes]
        self._by_label = defaultdict(list)
        for room in self._all:
            for pair in room.node.labels.items():
                self._by_label[pair].append(room)
        self._first_candidate: dict[Hashable, int] = {}

    def least_used(self, bundle: BundleRequest, used: Counter[_Room]) -> _Room:
        fitting = [room for room in self._all if room.fits(bundle)]
        if not fitting:
            raise NoRoom(bundle)
        return min(fitting, key=used.__getitem__)

    def first_fit(self, bundle: BundleRequest) -> _Room:
        """Room only shrinks, so a search goes on from where the last one like it ended."""
        pairs = tuple(bundle.selector.items())
        rooms = min((self._by_label[pair] for pair in pairs), key=len, default=self._all)
        kind = (bundle.cpus, bundle.gpus, bundle.gpu_bytes, bundle.host_bytes, pairs)
        for index in range(self._first_candidate.get(kind, 0), len(rooms)):
            if rooms[index].fits(bundle):
                self._first_candidate[kind] = index
                return rooms[index]
        raise NoRoom(bundle)


def choose_nodes(
    bundles: Sequence[BundleRequest], neighbours: Sequence[Sequence[int]], resources: Resources
) -> list[Node]:
    """All on one node if they fit; else beside their neighbours; else wherever they fit.

    A table's shards are there to use several nodes' memory, so they spread out instead.
    `neighbours` lists, for each bundle, those that it exchanges tensors with.
    """
    # The caller's node comes first. GPU nodes come last, to keep their cores for GPU workers.
    nodes = sorted(resources.nodes, key=lambda node: (node.id != resources.caller_node, node.gpus))
    hardest_first = sorted(range(len(bundles)), key=lambda index: _ease(bundles[index]))
    spreads = len(nodes) > 1 and any(bundle.spread for bundle in bundles)
    if not spreads and (node := _node_for_all([bundles[index] for index in hardest_first], nodes)):
        return [node] * len(bundles)
    try:
        return _assign(bundles, list(_outwards(bundles, neighbours)), neighbours, nodes)
    except NoRoom:
        return _assign(bundles, hardest_first, [()] * len(bundles), nodes)


def _ease(bundle: BundleRequest) -> tuple[int, ...]:
    return -len(bundle.selector), -bundle.gpus, -bundle.gpu_bytes, -bundle.host_bytes, -bundle.cpus


def _node_for_all(bundles: Sequence[BundleRequest], nodes: Sequence[Node]) -> Node | None:
    cpus = sum(bundle.cpus for bundle in bundles)
    gpus = sum(bundle.gpus for bundle in bundles)
    if gpus % WHOLE:  # pipelines that each take a fraction spread out
        nodes = sorted(nodes, key=lambda node: -_Room(node).most_of_one_gpu)
    for node in nodes:
        if cpus <= to_units(node.free_cpus) and gpus <= to_units(node.free_gpus):
            room = _Room(node)
            for bundle in bundles:
                if not room.fits(bundle):
                    break
                room.take(bundle)
            else:
                return node
    return None


def _outwards(
    bundles: Sequence[BundleRequest], neighbours: Sequence[Sequence[int]]
) -> Iterator[int]:
    """First the bundles that only some nodes can hold, then the others, spreading out from them."""
    choosy = [index for index, bundle in enumerate(bundles) if bundle.gpus or bundle.selector]
    choosy.sort(key=lambda index: not bundles[index].selector)
    seen = set(choosy)
    queue = deque(choosy)
    unseen = (index for index in range(len(bundles)) if index not in seen)
    for _ in bundles:
        index = queue.popleft() if queue else next(unseen)
        seen.add(index)
        yield index
        for neighbour in neighbours[index]:
            if neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)


def _assign(
    bundles: Sequence[BundleRequest],
    order: Sequence[int],
    neighbours: Sequence[Sequence[int]],
    nodes: Sequence[Node],
) -> list[Node]:
    rooms = _Rooms(nodes)
    chosen: dict[int, _Room] = {}
    used: defaultdict[str, Counter[_Room]] = defaultdict(Counter)
    for index in order:
        bundle = bundles[index]
        nearby = Counter(chosen[other] for other in neighbours[index] if other in chosen)
        beside = (room for room, _ in nearby.most_common() if room.fits(bundle))
        if bundle.spread is None:
            chosen[index] = next(beside, None) or rooms.first_fit(bundle)
        else:
            chosen[index] = rooms.least_used(bundle, used[bundle.spread])
            used[bundle.spread][chosen[index]] += 1
        chosen[index].take(bundle)
    return [chosen[index].node for index in range(len(bundles))]
