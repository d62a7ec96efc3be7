"""The plan: where each module runs and what crosses between workers, as data, text and JSON."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from hetero.scheduler.amounts import in_bytes
from hetero.scheduler.shards import whole_name

LinkKind = Literal["shared-memory", "ray", "in-process"]

_NODE_ID_DIGITS = 12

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
    gpu_usage: tuple[float, ...] = ()  # the share that is taken, of each GPU known to be in use
    memory: int = 0  # bytes, if known
    gpu_memory: tuple[int, ...] = ()  # the free bytes of each GPU, if they were measured


@dataclass(frozen=True)
class Resources:
    """What the scheduler knows of a cluster."""

    nodes: tuple[Node, ...]
    caller_node: str | None = None
    shared_memory: bool = True
    in_process: bool = False  # the workers are objects in the caller, and reserve nothing

    def link_between(self, node: str | None, other: str | None) -> LinkKind:
        if self.in_process:
            return "in-process"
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
    threads: int  # for training, and for all else if it `has_declared_cpus`
    has_declared_cpus: bool = False


@dataclass(frozen=True)
class Memory:
    """The bytes of one replica's weights and cache, with gradients and optimizer state if any."""

    gpu: int
    host: int


@dataclass(frozen=True)
class Worker:
    """`device` is where it computes, which differs from `declared_device` under a fallback."""

    name: str
    declared_device: str
    device: str
    modules: tuple[str, ...]
    replicas: tuple[Replica, ...]
    part_of: str | None = None  # if it holds parts of a `device_map`: the worker that calls them
    memory: Memory | None = None  # as declared, if it has a share of a module with a `device_map`

    def describe(self, replica: Replica) -> dict[str, Any]:
        return {
            "name": self.name,
            "replica": self.replicas.index(replica),
            "declared_device": self.declared_device,
            "device": self.device,
            "node": replica.node,
            "pid": None,
            "modules": list(self.modules),
        }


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
class Choice:
    """Where `auto` put a module. `bytes` is what it was reckoned to need there."""

    module: str
    device: str
    bytes: int
    reason: str


@dataclass(frozen=True)
class Cache:
    """What an hf.Generate that batches continuously keeps of its sequences, on each replica."""

    module: str
    tokens: int
    bytes: int


@dataclass(frozen=True)
class Plan:
    """Stages are in order of depth, so that every crossing leads to a later one."""

    name: str
    workers: tuple[Worker, ...]
    stages: tuple[Stage, ...]
    crossings: tuple[Crossing, ...]
    bundles: tuple[Bundle, ...]
    notes: tuple[str, ...] = ()  # such as on rows that cannot be joined or cut
    choices: tuple[Choice, ...] = ()
    caches: tuple[Cache, ...] = ()

    def called_by(self, stage: Stage) -> list[Worker]:
        """The workers that hold parts of the stage's modules."""
        parts = (worker for worker in self.workers if worker.part_of == stage.worker)
        return [worker for worker in parts if whole_name(worker.name) in stage.modules]

    def __str__(self) -> str:
        return to_table(self)


def to_json(plan: Plan) -> dict[str, Any]:
    """The plan's own fields as lists and dicts, with its notes. Stage -1 is the caller."""
    return {**orjson.loads(orjson.dumps(plan)), "notes": notes_of(plan)}


def notes_of(plan: Plan) -> list[str]:
    return [*fallback_notes(plan.workers), *plan.notes]


def fallback_notes(workers: Iterable[Worker]) -> list[str]:
    """A sentence for each worker that does not run where it was declared."""
    return [
        f"worker '{worker.name}' is declared on {worker.declared_device} but runs on the CPU, "
        "as the cluster has no GPU (fallback: cpu)"
        for worker in workers
        if worker.device != worker.declared_device
    ]


def device_label(worker: Worker) -> str:
    if worker.device == worker.declared_device:
        return worker.device
    return f"{worker.device} (fallback from {worker.declared_device})"


def to_table(plan: Plan) -> str:
    ends = {stage.index: f"{stage.index} ({stage.worker})" for stage in plan.stages}
    ends[CALLER] = "caller"
    gpus = _gpu_labels(plan)
    sections = [
        f"Pipeline {plan.name}",
        columns(
            ["Worker", "Device", "Node", "CPUs", "Threads", "GPUs"],
            [
                _actor_row(worker, replica, gpus.get(replica.bundle))
                for worker in plan.workers
                for replica in worker.replicas
            ],
        ),
        columns(
            ["Stage", "Worker", "Modules"],
            [[str(stage.index), stage.worker, ", ".join(stage.modules)] for stage in plan.stages],
        ),
        _parts_table(plan),
        _memory_table(plan),
        _caches_table(plan),
        choices_table(plan.choices),
        columns(
            ["Crossing", "From", "To", "Link", "Cast"],
            [
                [c.value, ends[c.source], ends[c.target], c.link or "same worker", c.cast or "-"]
                for c in plan.crossings
            ],
        ),
        "\n".join(f"Note: {note}." for note in notes_of(plan)),
    ]
    return "\n\n".join(filter(None, sections))


def choices_table(choices: Sequence[Choice]) -> str:
    rows = [[choice.module, choice.device, choice.reason] for choice in choices]
    return columns(["Auto", "Device", "Reason"], rows) if rows else ""


def _parts_table(plan: Plan) -> str:
    rows = [
        [part, worker.name, f"{stage.index} ({stage.worker})"]
        for stage in plan.stages
        for worker in plan.called_by(stage)
        for part in worker.modules
    ]
    return columns(["Part", "Worker", "Called by"], rows) if rows else ""


def _memory_table(plan: Plan) -> str:
    rows = [
        [worker.name, in_bytes(worker.memory.gpu), in_bytes(worker.memory.host)]
        for worker in plan.workers
        if worker.memory
    ]
    return columns(["Memory of", "On its GPU", "On the host"], rows) if rows else ""


def _caches_table(plan: Plan) -> str:
    rows = [
        [cache.module, "continuous", f"{cache.tokens:,} tokens ({in_bytes(cache.bytes)})"]
        for cache in plan.caches
    ]
    return columns(["Generates", "Batching", "Cache"], rows) if rows else ""


def _gpu_labels(plan: Plan) -> dict[int, str]:
    """By bundle. The GPUs are numbered to show which actors share one."""
    with_gpus = [(index, bundle) for index, bundle in enumerate(plan.bundles) if bundle.gpus]
    return {
        index: f"on GPU {number} ({bundle.gpus:g} reserved)"
        for number, (index, bundle) in enumerate(with_gpus)
    }


def _actor_row(worker: Worker, replica: Replica, gpu: str | None) -> list[str]:
    is_ray_id = len(replica.node) > 32
    return [
        replica.address,
        device_label(worker),
        replica.node[:_NODE_ID_DIGITS] if is_ray_id else replica.node,
        f"{replica.cpus:g}",
        str(replica.threads),
        f"{replica.gpus:g} {gpu}" if gpu else "-",
    ]


def columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Never wrapped or cut to a terminal's width, so that every name can be searched for."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    widths[-1] = 0
    return "\n".join("  ".join(map(str.ljust, row, widths)) for row in (header, *rows))
