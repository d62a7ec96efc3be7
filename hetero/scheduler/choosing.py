"""Chooses a device for each part of a model, and says why. Specs and `distribute` both use it."""

import math
from collections.abc import Iterable, Sequence

from hetero.errors import PlacementError
from hetero.scheduler.amounts import in_bytes, in_ms
from hetero.scheduler.costs import CPU, Problem, Unit
from hetero.scheduler.plan import Choice
from hetero.scheduler.search import ON_CPU, Group, Layout, search


def choose(problem: Problem, is_measured: bool = False) -> list[Choice]:
    """For each unit that is not pinned, in their order. Raises if they cannot all have room.

    Reasons quote times only if these were measured.
    """
    by_name = {unit.name: unit for unit in problem.units}
    members = [[by_name[name] for name in names] for names in connected(by_name, problem.ties)]
    named = {*problem.capacities, *(unit.pinned for unit in problem.units if unit.pinned)}
    devices = [CPU, *sorted(named - {CPU}, key=lambda name: (len(name), name))]
    capacities = [problem.capacities.get(CPU, math.inf)]
    capacities += [problem.capacities.get(gpu, -1) for gpu in devices[1:]]
    groups = _groups(problem, members, devices)
    layout = search(groups, capacities)
    if layout.left_out is not None:
        raise _refusal(members[layout.left_out], layout.room, devices, capacities)
    reasons = _Reasons(groups, layout, devices, capacities, is_measured)
    chosen = {}
    for index, units in enumerate(members):
        device = devices[layout.devices[index]]
        pinned = next((unit for unit in units if unit.pinned), None)
        leader = pinned or units[0]
        for unit in (unit for unit in units if not unit.pinned):
            reason = reasons.of(index, units) if unit is leader else f"it goes with '{leader.name}'"
            chosen[unit.name] = Choice(unit.name, device, unit.bytes, reason)
    return [chosen[unit.name] for unit in problem.units if unit.name in chosen]


def connected(names: Iterable[str], pairs: Iterable[tuple[str, str]]) -> list[list[str]]:
    """The sets of names that these pairs join, each in the order given."""
    parents = {name: name for name in names}

    def root(name: str) -> str:
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    for one, other in pairs:
        parents[root(other)] = root(one)
    sets: dict[str, list[str]] = {}
    for name in parents:
        sets.setdefault(root(name), []).append(name)
    return list(sets.values())


def _groups(problem: Problem, members: Sequence[list[Unit]], devices: list[str]) -> list[Group]:
    groups = []
    for units in members:
        pins = {unit.pinned: unit.name for unit in units if unit.pinned}
        if len(pins) > 1:
            (here, one), (there, other), *_ = pins.items()
            raise PlacementError(
                f"'{one}' on {here} and '{other}' on {there} are tied to each other, so they need "
                "one device; give them the same"
            )
        groups.append(
            Group(
                sum(unit.bytes for unit in units),
                sum(unit.cpu_seconds for unit in units),
                sum(unit.gpu_seconds for unit in units),
                next(map(devices.index, pins), None),
            )
        )
    group_of = {unit.name: index for index, units in enumerate(members) for unit in units}
    for edge in problem.edges:
        source, target = group_of[edge.source], group_of[edge.target]
        if source != target:
            groups[source].neighbours[target] += edge.seconds
            groups[target].neighbours[source] += edge.seconds
    return groups


class _Reasons:
    def __init__(
        self,
        groups: list[Group],
        layout: Layout,
        devices: list[str],
        capacities: list[float],
        is_measured: bool,
    ) -> None:
        self._groups = groups
        self._layout = layout
        self._devices = devices
        self._capacities = capacities
        self._is_measured = is_measured
        self._gpus = [gpu for gpu in range(1, len(devices)) if capacities[gpu] >= 0]
        placed = zip(groups, layout.devices, strict=True)
        chosen = {device for group, device in placed if group.pinned is None}
        self._shares_work = len(chosen - {ON_CPU}) > 1

    def of(self, index: int, units: Sequence[Unit]) -> str:
        group, device = self._groups[index], self._layout.devices[index]
        needs = f"{_needs(units)} {in_bytes(group.bytes)}"
        return self._on_gpu(group, device, needs) if device else self._on_cpu(group, needs)

    def _on_gpu(self, group: Group, gpu: int, needs: str) -> str:
        gain, capacity = group.cpu_seconds - group.gpu_seconds, self._capacities[gpu]
        if gain > 0:
            why = f"a GPU saves {in_ms(gain)} a batch" if self._is_measured else "a GPU is faster"
        elif group.bytes > self._layout.room[ON_CPU]:
            why = "the CPU has no room for it"
        else:
            why = "that saves crossings"
        room = f"of {in_bytes(capacity)}" if capacity < math.inf else "of an unknown amount"
        return f"{why}, and {needs} {room}" + "; the GPUs share the work" * self._shares_work

    def _on_cpu(self, group: Group, needs: str) -> str:
        if not self._gpus:
            return "there is no GPU to plan for, by max_memory or else by the cluster"
        largest = max(self._gpus, key=self._capacities.__getitem__)
        if group.bytes > self._capacities[largest]:
            has = in_bytes(self._capacities[largest])
            return f"{needs}, more than the {has} of {self._devices[largest]}"
        if group.cpu_seconds <= group.gpu_seconds:
            return "a GPU would not compute it faster"
        if group.bytes > (left := max(self._layout.room[gpu] for gpu in self._gpus)):
            return (
                f"{needs}, and modules that are declared there or gain more there leave a GPU "
                f"only {in_bytes(max(left, 0))}"
            )
        return "the crossings would cost more than a GPU saves"


def _needs(units: Sequence[Unit]) -> str:
    return f"its group of {len(units)} modules needs" if len(units) > 1 else "it needs"


def _refusal(
    units: Sequence[Unit], room: list[float], devices: list[str], capacities: list[float]
) -> PlacementError:
    name, size = max(units, key=lambda unit: unit.bytes).name, sum(unit.bytes for unit in units)
    rooms = ", ".join(
        f"{device} has {in_bytes(capacity)}"
        + (f" ({in_bytes(max(left, 0))} beside the other modules)" if size <= capacity else "")
        for device, capacity, left in zip(devices, capacities, room, strict=True)
        if capacity >= 0
    )
    needs = f"{_needs(units)} {in_bytes(size)} ({size:,} bytes)"
    return PlacementError(
        f"module '{name}' fits nowhere: {needs}, but {rooms}; make it smaller, raise max_memory, "
        "or add a device with more",
        "max_memory",
    )
