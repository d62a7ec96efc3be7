"""What there is to plan for, with the memory that it really has."""

from dataclasses import replace

import psutil
import torch

from hetero.runtime.in_process import resources_of_process
from hetero.scheduler import Resources


def find_resources(address: str | None, in_process: bool, with_memory: bool) -> Resources:
    """It starts no Ray."""
    if in_process:
        resources = resources_of_process()
    else:
        from hetero.actors.cluster import connect, current_resources, would_embed  # imports Ray

        if with_memory and not would_embed(address):
            with connect(address) as connection:
                return measure_memory(connection.resources())
        resources = current_resources(address)
    return measure_memory(resources) if with_memory else resources


def measure_memory(resources: Resources) -> Resources:
    """For a cluster that is still joined. It takes a Ray task on each node that has a GPU."""
    own = psutil.virtual_memory().total + psutil.swap_memory().total
    nodes = [
        replace(node, memory=own) if node.id == resources.caller_node else node
        for node in resources.nodes
    ]
    if resources.in_process:
        free = [torch.cuda.mem_get_info(index)[0] for index in range(int(nodes[0].gpus))]
        return replace(resources, nodes=(replace(nodes[0], gpu_memory=tuple(free)),))
    from hetero.actors.gpu_memory import with_gpu_memory

    return with_gpu_memory(replace(resources, nodes=tuple(nodes)))
