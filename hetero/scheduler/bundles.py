"""Groups actors into the bundles of a placement group, before any node is chosen."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hetero.errors import PlacementError
from hetero.scheduler.plan import Memory

ACCELERATOR_LABEL = "ray.io/accelerator-type"

WHOLE = 10_000
"""Amounts are whole numbers of ten-thousandths, as in Ray, so that fractions add up exactly."""

# Small shares by default, so that many workers fit a laptop, and a replacement can start beside
# the pipeline that it replaces.
DEFAULT_CPUS = WHOLE // 20
DEFAULT_GPUS = WHOLE // 10


@dataclass(frozen=True)
class WorkerRequest:
    """What one worker asks for. `cpus` and `gpus` are for each replica; None is the default."""

    name: str
    device: str
    modules: tuple[str, ...]
    cpus: float | None = None
    gpus: float | None = None
    replicas: int = 1
    accelerator: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    spread: str | None = None  # workers with the same one go to different nodes, as far as may be
    part_of: str | None = None
    held: Mapping[str, int] = field(default_factory=dict)  # one replica's bytes by module, if known
    on_host: int | None = None  # the bytes of its host parts; None if a node's memory is no concern

    @property
    def memory(self) -> Memory | None:
        if self.on_host is None:
            return None
        held = sum(self.held.values())
        return (
            Memory(0, self.on_host + held) if self.device == "cpu" else Memory(held, self.on_host)
        )

    @property
    def selector(self) -> dict[str, str]:
        """The labels that its node must have."""
        wanted = {ACCELERATOR_LABEL: self.accelerator} if self.accelerator else {}
        return {**self.labels, **wanted}


@dataclass(frozen=True)
class ActorRequest:
    """One replica of a worker."""

    worker: WorkerRequest
    replica: int
    gpus: int = 0

    @property
    def cpus(self) -> int:
        return DEFAULT_CPUS if self.worker.cpus is None else max(to_units(self.worker.cpus), 1)


@dataclass(frozen=True)
class BundleRequest:
    """Actors that must share a node, and a GPU if they use one."""

    actors: tuple[ActorRequest, ...]
    cpus: int
    gpus: int
    selector: Mapping[str, str]

    @cached_property
    def gpu_bytes(self) -> int:
        return sum(sum(actor.worker.held.values()) for actor in self.actors) if self.gpus else 0

    @cached_property
    def host_bytes(self) -> int:
        return sum(actor.worker.memory.host for actor in self.actors if actor.worker.memory)

    @property
    def spread(self) -> str | None:
        return self.actors[0].worker.spread


def to_units(amount: float) -> int:
    """Rounds down, so that three thirds fit in one, but not 0.57 × 10,000 = 5699.99…"""
    return math.floor(amount * WHOLE + 1e-6)


def exact_in_ray(units: int, step: int) -> int:
    """The nearest amount, going by `step`, that Ray's truncation leaves as it is.

    Ray takes 0.0996 for 0.0995, and does so again each time that it passes an amount on.
    """
    while int(units / WHOLE * WHOLE) != units:
        units += step
    return units


def demand(requests: Sequence[WorkerRequest]) -> list[tuple[dict[str, float], dict[str, str]]]:
    """The least that an autoscaler must provide: each bundle's resources and label selector."""
    return [
        (
            {
                kind: units / WHOLE
                for kind, units in (("CPU", bundle.cpus), ("GPU", bundle.gpus))
                if units
            },
            dict(bundle.selector),
        )
        for bundle in request_bundles(requests)
    ]


def request_bundles(requests: Sequence[WorkerRequest], spread: int = 1) -> list[BundleRequest]:
    """Each CPU actor has a bundle to itself. A GPU worker's replicas go round `spread` GPUs."""
    bundles = []
    sharing_a_gpu = defaultdict(list)
    for worker in requests:
        for replica in range(worker.replicas):
            actor = ActorRequest(worker, replica)
            if worker.device == "cpu":
                bundles.append(_bundle([actor], whole_gpu=False))
            else:
                sharing_a_gpu[worker.device.removesuffix(":0"), replica % spread].append(actor)
    # Ray may put two fractions on one GPU, so only whole GPUs are sure to be different ones.
    whole_gpu = len(sharing_a_gpu) > 1
    for actors in sharing_a_gpu.values():
        packed = _pack(_share_gpu(actors, WHOLE if whole_gpu else DEFAULT_GPUS))
        bundles += [_bundle(group, whole_gpu) for group in packed]
    return bundles


def _share_gpu(actors: Sequence[ActorRequest], default_total: int) -> list[ActorRequest]:
    """Give each actor the fraction that it asked for, or its part of the default."""
    asked = [to_units(actor.worker.gpus or 0) for actor in actors]
    unspecified = asked.count(0)
    left = WHOLE - sum(asked)
    total = min(default_total, left) if left >= unspecified else DEFAULT_GPUS
    share = max(total // max(unspecified, 1), 1)
    return [
        ActorRequest(actor.worker, actor.replica, gpus or share)
        for actor, gpus in zip(actors, asked, strict=True)
    ]


def _pack(actors: Sequence[ActorRequest]) -> list[list[ActorRequest]]:
    """First fit, largest first: the actors of each GPU, when they overflow one."""
    groups: list[list[ActorRequest]] = []
    room: list[int] = []
    first_with_room: dict[int, int] = {}
    for actor in sorted(actors, key=lambda actor: -actor.gpus):
        index = first_with_room.get(actor.gpus, 0)
        while index < len(groups) and room[index] < actor.gpus:
            index += 1
        if index == len(groups):
            groups.append([])
            room.append(WHOLE)
        groups[index].append(actor)
        room[index] -= actor.gpus
        first_with_room[actor.gpus] = index
    return groups


def _bundle(actors: Sequence[ActorRequest], whole_gpu: bool) -> BundleRequest:
    cpus = sum(actor.cpus for actor in actors)
    gpus = sum(actor.gpus for actor in actors)
    if len(actors) > 1:  # or the last of them would find no room
        cpus, gpus = exact_in_ray(cpus, +1), exact_in_ray(gpus, +1)
    return BundleRequest(
        actors=tuple(actors),
        cpus=_round_up(cpus) if cpus > WHOLE else cpus,
        gpus=_round_up(gpus) if whole_gpu or gpus > WHOLE else gpus,
        selector=_merge_selectors(actors),
    )


def _round_up(units: int) -> int:
    return math.ceil(units / WHOLE) * WHOLE


def _merge_selectors(actors: Sequence[ActorRequest]) -> dict[str, str]:
    asked_by: dict[str, WorkerRequest] = {}
    for actor in actors:
        worker = actor.worker
        for label, value in worker.selector.items():
            other = asked_by.setdefault(label, worker)
            if other.selector[label] != value:
                raise PlacementError(
                    f"workers '{other.name}' and '{worker.name}' share the GPU {worker.device} but "
                    f"ask for {label}={other.selector[label]} and {label}={value}; "
                    "give one of them another cuda:N",
                    f"workers.{worker.name}",
                )
    return {label: worker.selector[label] for label, worker in asked_by.items()}
