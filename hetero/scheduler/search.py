"""Looks for the cheapest assignment of groups to devices, as `costs.py` counts it.

Greedy starts and local moves serve any size. Branch and bound then settles a small problem. No step
looks at a clock or draws a random number, so the same problem always gets the same answer.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

ON_CPU = 0  # devices are numbered, with the GPUs from 1

_LARGE = 200  # groups, above which one start gets two sweeps
_MOST_SWEEPS = 8
_MOST_SWAPPED = 24  # of the groups on the CPU, and of those on a GPU
_MOST_FOR_BRANCHING = 16
_MOST_BRANCHES = 5_000
_GOOD_ENOUGH = 1.005
_ROUNDING = 1 - 1e-9


@dataclass
class Group:
    """Units that share a device. `neighbours` has the seconds of a crossing, by group."""

    bytes: int = 0
    cpu_seconds: float = 0.0
    gpu_seconds: float = 0.0
    pinned: int | None = None
    neighbours: dict[int, float] = field(default_factory=dict)

    @property
    def gain_by_byte(self) -> float:
        return (self.cpu_seconds - self.gpu_seconds) / max(self.bytes, 1)


class Layout:
    """An assignment, perhaps of only some groups, that keeps its cost and its room up to date."""

    def __init__(self, groups: Sequence[Group], capacities: Sequence[float]) -> None:
        self.groups = groups
        self.devices: list[int | None] = [None] * len(groups)
        self.room = list(capacities)
        self.loads = [0.0] * len(capacities)
        self.crossings = 0.0
        self.free = [index for index, group in enumerate(groups) if group.pinned is None]
        for index, group in enumerate(groups):
            self.put(index, group.pinned)

    @property
    def cost(self) -> float:
        return self.loads[ON_CPU] + max(self.loads[1:], default=0.0) + self.crossings

    def fits(self, index: int, device: int) -> bool:
        return self.groups[index].bytes <= self.room[device]

    def put(self, index: int, device: int | None) -> None:
        group, devices = self.groups[index], self.devices
        for where, sign in ((devices[index], -1), (device, 1)):
            if where is not None:
                self.room[where] -= sign * group.bytes
                self.loads[where] += sign * (group.gpu_seconds if where else group.cpu_seconds)
                for other, seconds in group.neighbours.items():
                    if devices[other] not in (None, where):
                        self.crossings += sign * seconds
        devices[index] = device

    def try_moves(self, moves: dict[int, int]) -> bool:
        """Move each of these groups to its device, if together they fit and cost less."""
        devices, loads, room, crossings = self.devices, [*self.loads], [*self.room], self.crossings
        for index, target in moves.items():
            group, source = self.groups[index], devices[index] or ON_CPU
            room[source] += group.bytes
            room[target] -= group.bytes
            loads[source] -= group.gpu_seconds if source else group.cpu_seconds
            loads[target] += group.gpu_seconds if target else group.cpu_seconds
            for other, seconds in group.neighbours.items():
                change = (moves.get(other, devices[other]) != target) - (devices[other] != source)
                crossings += change * seconds / (2 if other in moves else 1)
        cost = loads[ON_CPU] + max(loads[1:]) + crossings
        if cost >= self.cost * _ROUNDING or any(room[each] < 0 for each in moves.values()):
            return False
        for index, target in moves.items():
            self.put(index, target)
        return True


def search(groups: Sequence[Group], capacities: Sequence[float]) -> Layout | None:
    """The best layout found, or None. Groups are in running order, and room may be negative."""
    starts = [_filled(Layout(groups, capacities), count) for count in _gpu_counts(len(capacities))]
    whole = [each for each in starts if None not in each.devices]
    whole = whole or [each for each in [packed(groups, capacities)] if None not in each.devices]
    size = len(starts[0].free)
    promising = sorted(whole, key=_cost)[: 1 if size > _LARGE else 3]
    best = min(map(_improved, promising), key=_cost, default=None)
    if size <= _MOST_FOR_BRANCHING:
        better = _BranchAndBound(Layout(groups, capacities), best.cost if best else math.inf).run()
        best = _improved(better) if better else best
    return best and _in_order(best, capacities)


def _in_order(layout: Layout, capacities: Sequence[float]) -> Layout:
    """Among GPUs that are alike, a model passes from the lowest number to the highest."""
    pinned = {ON_CPU, *(group.pinned for group in layout.groups)}
    unused = [gpu for gpu in range(len(capacities)) if gpu not in pinned]
    renamed = {}
    for device in (each for each in dict.fromkeys(layout.devices) if each and each not in pinned):
        renamed[device] = next(gpu for gpu in unused if capacities[gpu] == capacities[device])
        unused.remove(renamed[device])
    for index in layout.free:
        layout.put(index, renamed.get(layout.devices[index] or ON_CPU, layout.devices[index]))
    return layout


def packed(groups: Sequence[Group], capacities: Sequence[float]) -> Layout:
    """The largest first, each where it leaves least room. What fits nowhere is left out."""
    layout = Layout(groups, capacities)
    for index in sorted(layout.free, key=lambda index: -groups[index].bytes):
        fitting = (device for device in range(len(capacities)) if layout.fits(index, device))
        layout.put(index, min(fitting, key=layout.room.__getitem__, default=None))
    return layout


def _cost(layout: Layout) -> float:
    return layout.cost


def _gpu_counts(devices: int) -> list[int]:
    """None, all, and the powers of two."""
    gpus = devices - 1
    return sorted({0, gpus, *(1 << power for power in range(gpus.bit_length()))})


def _filled(layout: Layout, count: int) -> Layout:
    """What gains most for its size goes to the roomiest GPUs, as one even stretch on each."""
    groups = layout.groups
    gpus = sorted(sorted(range(1, len(layout.room)), key=lambda gpu: -layout.room[gpu])[:count])
    by_gain = sorted(layout.free, key=lambda index: -groups[index].gain_by_byte)
    rooms = [max(layout.room[gpu], 0) for gpu in gpus]
    left, most, chosen = sum(rooms), max(rooms, default=-1), []
    for index in by_gain:
        if groups[index].gain_by_byte > 0 and groups[index].bytes <= min(left, most):
            chosen.append(index)
            left -= groups[index].bytes
    _lay_in_stretches(layout, sorted(chosen), gpus)
    for index in by_gain:
        if layout.devices[index] is None:
            order = [*gpus, ON_CPU] if groups[index].gain_by_byte > 0 else [ON_CPU, *gpus]
            layout.put(index, next((each for each in order if layout.fits(index, each)), None))
    return layout


def _lay_in_stretches(layout: Layout, chosen: list[int], gpus: list[int]) -> None:
    seconds = sum(layout.groups[index].gpu_seconds for index in chosen)
    size = sum(layout.groups[index].bytes for index in chosen)
    waiting = chosen[::-1]
    for place, gpu in enumerate(gpus):
        share = (seconds + sum(layout.loads[each] for each in gpus[place:])) / len(gpus[place:])
        room_after = sum(max(layout.room[each], 0) for each in gpus[place + 1 :])
        while waiting and layout.fits(waiting[-1], gpu):
            group = layout.groups[waiting[-1]]
            has_its_share = layout.loads[gpu] + group.gpu_seconds / 2 > share
            if has_its_share and size <= room_after and gpu != gpus[-1]:
                break
            layout.put(waiting.pop(), gpu)
            seconds, size = seconds - group.gpu_seconds, size - group.bytes


def _improved(layout: Layout) -> Layout:
    for _ in range(2 if len(layout.free) > _LARGE else _MOST_SWEEPS):
        if not sum(map(layout.try_moves, _moves(layout))):
            break
    return layout


def _moves(layout: Layout) -> Iterator[dict[int, int]]:
    """One group; a stretch of groups on one device; and two that trade the CPU for a GPU."""
    devices, groups, gpus = layout.devices, layout.groups, range(1, len(layout.room))
    idlest = min(gpus, key=layout.loads.__getitem__, default=ON_CPU)
    roomiest = max(gpus, key=layout.room.__getitem__, default=ON_CPU)
    stretches = [list(stretch) for _, stretch in groupby(layout.free, devices.__getitem__)]
    for moved in [*([index] for index in layout.free), *(s for s in stretches if len(s) > 1)]:
        near = {devices[other] or ON_CPU for index in moved for other in groups[index].neighbours}
        for device in sorted({ON_CPU, idlest, roomiest, *near}):
            if device != devices[moved[0]] and layout.fits(moved[0], device):
                yield dict.fromkeys(moved, device)
    by_gain = sorted(layout.free, key=lambda index: groups[index].gain_by_byte)
    inside = [index for index in by_gain if devices[index] and groups[index].bytes]
    outside = [index for index in by_gain[::-1] if not devices[index] and groups[index].bytes]
    for entering in outside[:_MOST_SWAPPED]:
        for leaving in inside[:_MOST_SWAPPED]:
            if (gpu := devices[leaving]) and not devices[entering]:
                yield {leaving: ON_CPU, entering: gpu}


class _BranchAndBound:
    def __init__(self, layout: Layout, to_beat: float) -> None:
        groups = layout.groups
        self._layout = layout
        self._to_beat = to_beat
        self._best: list[int | None] | None = None
        self._branches = 0
        self._order = sorted(layout.free, key=lambda index: -_weight(groups[index]))
        self._densest = sorted(
            layout.free, key=lambda i: -groups[i].cpu_seconds / max(groups[i].bytes, 1e-9)
        )

    def run(self) -> Layout | None:
        """A layout that costs less than the one to beat, if it finds one."""
        self._branch(0)
        for index, device in enumerate(self._best or ()):
            self._layout.put(index, device)
        return self._layout if self._best is not None else None

    def _branch(self, depth: int) -> None:
        layout = self._layout
        self._branches += 1
        if depth == len(self._order):
            if layout.cost < self._to_beat * _ROUNDING:
                self._to_beat, self._best = layout.cost, layout.devices.copy()
            return
        index, bounds = self._order[depth], []
        for device in self._distinct_devices():
            if layout.fits(index, device):
                layout.put(index, device)
                bounds.append((self._bound(), device))
                layout.put(index, None)
        for bound, device in sorted(bounds):
            if bound * _GOOD_ENOUGH < self._to_beat and self._branches < _MOST_BRANCHES:
                layout.put(index, device)
                self._branch(depth + 1)
        layout.put(index, None)

    def _distinct_devices(self) -> list[int]:
        """Of unused GPUs with the same room, only the first."""
        used, room = {ON_CPU, *self._layout.devices}, self._layout.room
        unused = {room[gpu]: gpu for gpu in reversed(range(len(room))) if gpu not in used}
        return [device for device in range(len(room)) if device in used] + [*unused.values()]

    def _bound(self) -> float:
        """The least that the rest can add: for want of room, or spread evenly over the GPUs."""
        layout = self._layout
        rooms = [max(room, 0) for room in layout.room[1:]]
        left, most, gpus = sum(rooms), max(rooms, default=-1), len(rooms) or 1
        crowded_out, spread = 0.0, sum(layout.loads[1:]) / gpus
        for group in (layout.groups[i] for i in self._densest if layout.devices[i] is None):
            spread += min(group.cpu_seconds, group.gpu_seconds / gpus)
            if group.bytes > most:
                crowded_out += group.cpu_seconds
            elif group.bytes > left:
                crowded_out, left = crowded_out + group.cpu_seconds * (1 - left / group.bytes), 0
            else:
                left -= group.bytes
        return max(layout.cost + crowded_out, layout.loads[ON_CPU] + spread + layout.crossings)


def _weight(group: Group) -> float:
    return group.cpu_seconds + sum(group.neighbours.values())
