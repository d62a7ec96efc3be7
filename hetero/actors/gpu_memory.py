"""How much memory each node's GPUs have free now, whoever holds the rest."""

import logging
from dataclasses import replace
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hetero.actors import compat
from hetero.scheduler import Resources

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 20.0


def with_gpu_memory(resources: Resources) -> Resources:
    """A node that cannot tell keeps an empty `gpu_memory`, and so is refused nothing."""
    with_gpus = [node.id for node in resources.nodes if node.gpus]
    if not with_gpus:
        return resources
    free = _ask(with_gpus) if ray.is_initialized() else {with_gpus[0]: compat.free_gpu_bytes()}
    nodes = (replace(node, gpu_memory=tuple(free.get(node.id, ()))) for node in resources.nodes)
    return replace(resources, nodes=tuple(nodes))


def _ask(nodes: list[str]) -> dict[str, list[int]]:
    """By a task, even of this node: only its Ray knows which of its GPUs it may use."""
    asked = {
        _reading()
        .options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False))
        .remote(): node
        for node in nodes
    }
    answered, silent = ray.wait(list(asked), num_returns=len(asked), timeout=_ANSWER_SECONDS)
    free = {}
    for answer in silent:
        ray.cancel(answer)
    for answer in answered:
        try:
            free[asked[answer]] = ray.get(answer)
        except RayError:  # if it lacks hetero or is going away, starting a worker there says so
            logger.debug("node %s could not read its GPUs' memory", asked[answer], exc_info=True)
    for node in (node for node in nodes if node not in free):
        logger.warning("node %s did not tell its GPUs' free memory, so none is checked", node[:12])
    return free


@cache
def _reading() -> Any:
    return ray.remote(name="hetero-gpu-memory", num_cpus=0, max_retries=0)(compat.free_gpu_bytes)
