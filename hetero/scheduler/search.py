"""A beam search for the cheapest assignment of groups to devices, as `costs.py` counts it.

The groups are placed one after another. After each, only the most promising partial layouts are
kept, judged by their cost so far and an estimate for the groups still to come. Nothing looks at a
clock or draws a random number, so the same problem always gets the same answer.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

ON_CPU = 0  # devices are numbered, with the GPUs from 1

_MOST_LAYOUTS = 50_000  # kept over all steps together, so a small problem gets a wide beam
_LEAST_WIDTH = 50
_UNPLACED = -1
_DECIMALS = 10  # of a second. Layouts that differ by less are tied, and the lower devices win.


@dataclass
class Group:
    """Units that share a device. `neighbours` has the seconds of a crossing, by group."""

    bytes: int
    cpu_seconds: float
    gpu_seconds: float
    pinned: int | None = None
    neighbours: dict[int, float] = field(default_factory=lambda: defaultdict(float))


class Layout(NamedTuple):
    devices: list[int]  # by group
    room: list[float]  # the bytes that are left, by device
    cost: float
    left_out: int | None = None  # the group that fits nowhere, at which the search ended


def search(groups: Sequence[Group], capacities: Sequence[float]) -> Layout:
    """The better of two searches: in running order, which finds few crossings, and by size."""
    pinned = [index for index, group in enumerate(groups) if group.pinned is not None]
    free = [index for index, group in enumerate(groups) if group.pinned is None]
    largest_first = sorted(free, key=lambda index: -groups[index].bytes)
    packed = _search_in_order(groups, capacities, pinned + largest_first)
    in_order = _search_in_order(groups, capacities, pinned + free)
    return in_order if in_order.left_out is None and in_order.cost <= packed.cost else packed


def _search_in_order(
    groups: Sequence[Group], capacities: Sequence[float], order: Sequence[int]
) -> Layout:
    # A row for each partial layout, the most promising first.
    devices = np.full((1, len(groups)), _UNPLACED, np.int16)
    room = np.array([capacities], float)
    loads = np.zeros_like(room)
    crossings = estimates = np.zeros(1)
    outlook = _Outlook(groups, capacities)
    width = max(_MOST_LAYOUTS // max(len(groups), 1), _LEAST_WIDTH)
    for index in order:
        group = groups[index]
        if group.pinned is None:
            parents, targets = np.nonzero(room >= group.bytes)
        else:
            parents, targets = np.arange(len(room)), np.full(len(room), group.pinned)
        if not len(parents):
            return Layout(devices[0].tolist(), room[0].tolist(), math.inf, left_out=index)

        room, loads, crossings = room[parents], loads[parents], crossings[parents]
        at_targets = np.arange(len(parents)), targets
        room[at_targets] -= group.bytes
        loads[at_targets] += np.where(targets == ON_CPU, group.cpu_seconds, group.gpu_seconds)
        for neighbour, seconds in group.neighbours.items():
            if devices[0, neighbour] != _UNPLACED:
                crossings += seconds * (devices[parents, neighbour] != targets)

        outlook.remove(index)
        estimates = (outlook.compute_seconds(loads, room) + crossings).round(_DECIMALS)
        best = np.argsort(estimates, kind="stable")[:width]
        room, loads, crossings = room[best], loads[best], crossings[best]
        devices = devices[parents[best]]
        devices[:, index] = targets[best]
    return Layout(devices[0].tolist(), room[0].tolist(), estimates.min())


class _Outlook:
    """The groups still to be placed that a GPU computes faster, with the most gain a byte first."""

    def __init__(self, groups: Sequence[Group], capacities: Sequence[float]) -> None:
        largest_gpu = max(capacities[1:], default=-1)
        gains = {
            index: (group.cpu_seconds - group.gpu_seconds) / max(group.bytes, 1)
            for index, group in enumerate(groups)
            if group.cpu_seconds > group.gpu_seconds and group.bytes <= largest_gpu
        }
        by_gain = sorted(gains, key=lambda index: -gains[index])
        self._rows = {index: row for row, index in enumerate(by_gain, start=1)}
        self._needs = np.zeros((len(by_gain) + 1, 3))  # the first row is for taking none
        for index, row in self._rows.items():
            group = groups[index]
            self._needs[row] = group.bytes, group.cpu_seconds, group.gpu_seconds

    def remove(self, index: int) -> None:
        if index in self._rows:
            self._needs[self._rows[index]] = 0

    def compute_seconds(self, loads: np.ndarray, room: np.ndarray) -> np.ndarray:
        """What the CPU and the busiest GPU of each layout will compute in the end, less a constant.

        The groups to come are taken to fill the GPUs' room like a liquid, and to load the
        GPUs evenly.
        """
        if loads.shape[1] == 1:
            return loads[:, ON_CPU]
        sizes, cpu_seconds, gpu_seconds = self._needs.cumsum(0).T
        gpu_room = room[:, 1:].clip(0, sizes[-1])
        moved_bytes = gpu_room.sum(1).clip(0, sizes[-1])
        off_the_cpu = np.interp(moved_bytes, sizes, cpu_seconds)
        onto_gpus = np.interp(moved_bytes, sizes, gpu_seconds)

        # A GPU with little room cannot take its even share, which raises that of the others.
        seconds_a_byte = onto_gpus / moved_bytes.clip(min=1)
        limits = np.sort(loads[:, 1:] + gpu_room * seconds_a_byte[:, None], axis=1)
        total = loads[:, 1:].sum(1) + onto_gpus
        on_fuller_gpus = limits.cumsum(1) - limits
        shares = (total[:, None] - on_fuller_gpus) / np.arange(limits.shape[1], 0, -1)
        busiest = np.maximum(shares.max(1), loads[:, 1:].max(1))
        return loads[:, ON_CPU] - off_the_cpu + busiest
