"""The GPUs of one node: how much of each is free, and which of them a fraction should get."""

import re
from collections.abc import Iterable, Sequence

from hetero.scheduler.bundles import ACCELERATOR_LABEL, WHOLE, to_units
from hetero.scheduler.plan import Bundle, Node


def free_units(node: Node) -> list[int]:
    """Of each GPU that has any, the emptiest first."""
    used = [to_units(share) for share in node.gpu_usage]
    idle = max(int(node.gpus) - len(used), 0)
    free = sorted([WHOLE] * idle + [WHOLE - units for units in used], reverse=True)
    # What nobody is known to hold is taken from the emptiest, where a starting pipeline goes.
    unexplained = sum(free) - to_units(node.free_gpus)
    for index, units in enumerate(free):
        taken = min(max(unexplained, 0), units)
        free[index], unexplained = units - taken, unexplained - taken
    return sorted(filter(None, free), reverse=True)


def shares_to_block(node: Node, bundles: Sequence[Bundle]) -> list[float]:
    """What is free of the GPUs that these bundles of the node are not meant for, but would fit.

    Ray puts a fraction on the fullest GPU that has room. Reserving these for a moment leaves it
    only the emptiest.
    """
    asked = [to_units(bundle.gpus) for bundle in bundles if bundle.gpus]
    fractions = [units for units in asked if units < WHOLE]
    if not fractions:
        return []
    meant = len(fractions) + sum(units // WHOLE for units in asked)
    return [units / WHOLE for units in free_units(node)[meant:] if min(fractions) <= units < WHOLE]


def as_labelled(accelerator: str, nodes: Iterable[Node]) -> str:
    """The cluster's own label for this model of GPU, if it has one.

    Ray derives it from the name that the driver gives, so a GB200 may be "GB200" or "HGX-GB200".
    """
    labels = sorted({node.labels.get(ACCELERATOR_LABEL, "") for node in nodes} - {""})
    if accelerator in labels:
        return accelerator
    return next((label for label in labels if _model(label) == _model(accelerator)), accelerator)


def _model(name: str) -> list[str]:
    words = re.split(r"[-_\s]+", name.upper())
    return [word for word in words if word not in ("NVIDIA", "TESLA", "HGX", "DGX")]
