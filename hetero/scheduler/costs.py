"""The problem that `auto` solves: which device each part of a model takes, and what that costs.

The cost is one batch's time: all that the CPU computes, what the busiest GPU computes, and every
crossing. The other GPUs are free, since they work on other batches meanwhile.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

CPU = "cpu"

_LINK_BYTES_A_SECOND = 10e9
_HEADER_BYTES = 256


@dataclass(frozen=True)
class Unit:
    """A part of a model that lies on one device. Times are for one batch."""

    name: str
    bytes: int
    cpu_seconds: float
    gpu_seconds: float
    pinned: str | None = None  # the only device that it may have


@dataclass(frozen=True)
class Edge:
    """A value between two units. It takes `seconds` if they are on different devices."""

    source: str
    target: str
    seconds: float


@dataclass(frozen=True)
class Problem:
    """`capacities` are bytes by device, and name the GPUs. The CPU has no limit unless it is named.

    Pinned units use up a device's capacity, but may exceed it, or be on a GPU that is not named.
    """

    units: Sequence[Unit]
    edges: Sequence[Edge]
    capacities: Mapping[str, float]
    ties: Sequence[tuple[str, str]] = field(default_factory=tuple)  # units that stay together


def crossing_seconds(size: float) -> float:
    """An estimate, for a value of so many bytes."""
    return (size + _HEADER_BYTES) / _LINK_BYTES_A_SECOND


def cost(problem: Problem, devices: Mapping[str, str]) -> float:
    """The seconds of a batch, given each unit's device."""
    loads = dict.fromkeys([CPU, *devices.values()], 0.0)
    for unit in problem.units:
        device = devices[unit.name]
        loads[device] += unit.cpu_seconds if device == CPU else unit.gpu_seconds
    crossings = sum(
        edge.seconds for edge in problem.edges if devices[edge.source] != devices[edge.target]
    )
    return loads.pop(CPU) + max(loads.values(), default=0.0) + crossings
