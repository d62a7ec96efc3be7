"""Random problems for the chooser, and their best cost by brute force."""

import math
import random

import numpy as np

from hetero.scheduler.costs import Edge, Problem, Unit


def random_problem(seed, size, most_gpus=3):
    """Tables, dense layers and weightless modules, with a few pins and ties, and scarce memory."""
    chance = random.Random(seed)
    gpus = ["cuda", *(f"cuda:{n}" for n in range(1, chance.randint(1, most_gpus)))]
    units = []
    for number in range(size):
        kind = chance.choice(["table", "dense", "dense", "weightless"])
        held = {"table": 400, "dense": 100, "weightless": 0}[kind] * chance.uniform(0.1, 1)
        seconds = chance.uniform(0.1, 1) * (10 if kind == "dense" else 1)
        pinned = chance.choice(["cpu", *gpus]) if chance.random() < 0.1 else None
        speedup = chance.choice([0.7, 2, 5, 30])
        units.append(Unit(f"m{number}", int(held), seconds, seconds / speedup, pinned))
    crossing = chance.choice([0.05, 0.5, 3])
    edges = [
        Edge(f"m{source}", f"m{target}", crossing * chance.uniform(0.1, 1))
        for target in range(1, size)
        for source in {max(target - 1 - int(chance.expovariate(0.7)), 0) for _ in range(2)}
    ]
    free = [unit.name for unit in units if not unit.pinned]
    ties = [tuple(chance.sample(free, 2))] if len(free) > 1 and chance.random() < 0.3 else []
    total = sum(unit.bytes for unit in units)
    capacities = {gpu: int(total * chance.uniform(0.1, 1.2) / len(gpus)) for gpu in gpus}
    if chance.random() < 0.2:
        capacities["cpu"] = int(total * chance.uniform(0.2, 0.8))
    return Problem(units, edges, capacities, ties)


def best_cost(problem):
    """Over every assignment, by arithmetic of its own. Infinite if none fits."""
    devices = ["cpu", *(name for name in problem.capacities if name != "cpu")]
    options = [
        [devices.index(u.pinned)] if u.pinned else range(len(devices)) for u in problem.units
    ]
    axes = np.meshgrid(*options, indexing="ij", sparse=True)
    on = {unit.name: axis for unit, axis in zip(problem.units, axes, strict=True)}
    allowed, loads = np.array(True), []
    for one, other in problem.ties:
        allowed = allowed & (on[one] == on[other])
    for number, device in enumerate(devices):
        here = [(unit, on[unit.name] == number) for unit in problem.units]
        loads.append(sum(at * (u.gpu_seconds if number else u.cpu_seconds) for u, at in here))
        has_only_pins = sum(at for unit, at in here if not unit.pinned) == 0
        held = sum(at * unit.bytes for unit, at in here)
        allowed = allowed & (has_only_pins | (held <= problem.capacities.get(device, math.inf)))
    crossings = sum((on[e.source] != on[e.target]) * e.seconds for e in problem.edges)
    return np.where(allowed, loads[0] + np.maximum.reduce(loads[1:]) + crossings, math.inf).min()
