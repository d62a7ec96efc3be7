"""How much `auto` may put on each device: what `max_memory` allows, and what the cluster has."""

import math
from collections.abc import Mapping

from hetero.scheduler.bundles import WHOLE
from hetero.scheduler.costs import CPU
from hetero.scheduler.gpus import free_units
from hetero.scheduler.plan import Node, Resources

# Left free by default, for the CUDA context or the process, workspaces and unmeasured activations.
_RESERVE_BYTES, _RESERVE_SHARE = 512 << 20, 0.1


def capacities(
    max_memory: Mapping[str, int] | None, resources: Resources, replicas: int = 1
) -> dict[str, float]:
    """Bytes by device. `replicas` is the most that a GPU worker has; each needs its own copy."""
    free = _free_gpus(resources)
    memories = [node.memory for node in resources.nodes]
    on_cpu = sum(memories) if all(memories) else math.inf
    if max_memory is None:
        count = max(len(free) // replicas, min(len(free), 1))
        limits = {f"cuda:{number}".removesuffix(":0"): math.inf for number in range(count)}
        free = list(map(usable, free))
    else:
        limits = {device: size for device, size in max_memory.items() if device != CPU}
        on_cpu = max_memory.get(CPU, on_cpu)
    spread = max(min(replicas, len(free) // max(len(limits), 1)), 1)
    sharing = -(-replicas // spread)
    real = iter(free[spread - 1 :: spread])
    largest_first = sorted(limits, key=lambda gpu: -limits[gpu])
    on_gpus = {gpu: min(limits[gpu], next(real, math.inf)) / sharing for gpu in largest_first}
    return {CPU: on_cpu} | on_gpus


def usable(memory: float) -> float:
    return max(memory * (1 - _RESERVE_SHARE) - _RESERVE_BYTES, 0)


def _free_gpus(resources: Resources) -> list[float]:
    """Their free bytes, the most first. Several GPUs must each be free whole, but one need not."""
    whole = [
        size for node in resources.nodes for size in _memory_of(node, free_units(node).count(WHOLE))
    ]
    shared = [size for node in resources.nodes if node.free_gpus for size in _memory_of(node, 1)]
    return sorted(whole, reverse=True) or sorted(shared)[-1:]


def _memory_of(node: Node, count: int) -> list[float]:
    """Of its emptiest GPUs. One whose memory could not be read sets no limit."""
    return [*sorted(node.gpu_memory, reverse=True), *[math.inf] * count][:count]
