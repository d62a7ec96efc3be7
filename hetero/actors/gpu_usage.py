"""How much of each GPU is free. Ray reports only a node's total, but knows each actor's GPUs."""

from collections import defaultdict
from collections.abc import Hashable

from ray.util.placement_group import placement_group_table

from hetero.actors import compat


def gpu_usage_by_node() -> dict[str, dict[int, float]]:
    """By node id and GPU: the share that actors hold. It leaves out tasks, and empty bundles."""
    holdings: dict[tuple[str, int], dict[Hashable, float]] = defaultdict(dict)
    groups = placement_group_table()
    for number, held in enumerate(compat.gpus_of_actors()):
        shares = holdings[held.node, held.gpu]
        if held.bundle is None:
            shares[number] = held.share
        else:  # others can have no part of the bundle, however little its actors take
            group, index = held.bundle
            reserved = groups.get(group, {}).get("bundles", {}).get(index, {})
            shares[held.bundle] = reserved.get("GPU", held.share)
    usage: dict[str, dict[int, float]] = defaultdict(dict)
    for (node, gpu), shares in holdings.items():
        usage[node][gpu] = min(sum(shares.values()), 1.0)
    return usage
