"""What Ray and the workers print goes to the caller's log, since stdout is for results."""

import contextlib
import logging
from collections.abc import Iterable

from hetero.actors import compat
from hetero.actors.node_check import INSPECTION_TASK

logger = logging.getLogger(__name__)


def relaying_to_log() -> contextlib.AbstractContextManager[object]:
    """Enter it before `ray.init`."""
    return compat.redirecting_output(_relay)


def _relay(source: str | int, task_name: str | None, lines: Iterable[str]) -> None:
    # Ray's notices are mostly about a dead worker or node, which hetero reports itself. The node
    # check prints nothing, but Ray at times aborts while it retires so short-lived a process.
    is_from_ray = source in ("raylet", "autoscaler") or task_name == INSPECTION_TASK
    for line in lines:
        if is_from_ray:
            logger.info("%s: %s", source, line)
        else:
            # A module's own prints. Warnings show even where logging was never set up.
            logger.warning("(worker pid %s) %s", source, line)
