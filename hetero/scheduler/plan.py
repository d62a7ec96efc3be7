"""The plan: plain data that says where each module runs and what crosses between workers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

LinkKind = Literal["shared-memory", "ray"]

CALLER = -1
"""Stands for the calling process wherever a stage's index is expected."""


@dataclass(frozen=True)
class Node:
    """One Ray node. `cpus` and `gpus` are its totals."""

    id: str
    cpus: float
    gpus: float
    free_cpus: float
    free_gpus: float
    host: str = "localhost"
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Resources:
    """What the scheduler knows of a cluster."""

    nodes: tuple[Node, ...]
    caller_node: str | None = None
    shared_memory: bool = True

    def link_between(self, node: str | None, other: str | None) -> LinkKind:
        return "shared-memory" if self.shared_memory and node == other else "ray"


@dataclass(frozen=True)
class Bundle:
    """One bundle of the placement group. Actors in one bundle share its GPU."""

    node: str
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Replica:
    """One actor. Its address is the worker's name, with `#N` after it from the second on."""

    address: str
    node: str
    bundle: int
    cpus: float
    gpus: float
    threads: int


@dataclass(frozen=True)
class Worker:
    """`device` is where it computes, which differs from `declared_device` under a fallback."""

    name: str
    declared_device: str
    device: str
    modules: tuple[str, ...]
    replicas: tuple[Replica, ...]


@dataclass(frozen=True)
class Stage:
    """Modules of one worker and one depth, in the order in which they run."""

    index: int
    worker: str
    depth: int
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Crossing:
    """A value on its way from one stage to another, or from or to the `CALLER`.

    `link` is None from a worker to itself. `cast` reads like "float64 → float32".
    """

    value: str
    source: int
    target: int
    link: LinkKind | None
    cast: str | None


@dataclass(frozen=True)
class Plan:
    """Stages are in order of depth, so that every crossing leads to a later one."""

    name: str
    workers: tuple[Worker, ...]
    stages: tuple[Stage, ...]
    crossings: tuple[Crossing, ...]
    bundles: tuple[Bundle, ...]
    notes: tuple[str, ...] = ()  # on rows that cannot be joined or cut

    def __str__(self) -> str:
        from hetero.scheduler.table import to_table  # That module imports this one.

        return to_table(self)
