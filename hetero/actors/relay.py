"""What Ray and the workers say to the caller goes to the log, since stdout is for results."""

import contextlib
import logging
from typing import Any
from unittest.mock import patch

from ray._private import worker as ray_worker

from hetero.actors.node_check import INSPECTION_TASK

logger = logging.getLogger(__name__)


def relaying_to_log() -> contextlib.AbstractContextManager[object]:
    """Enter it before `ray.init`. Ray has no setting that keeps its notices off stdout."""
    return patch.object(ray_worker, "print_to_stdstream", _relay)


def _relay(batch: dict[str, Any], ignore_prefix: bool) -> None:
    source, lines = batch["pid"], batch["lines"]
    if source == "autoscaler":
        lines = ray_worker.filter_autoscaler_events(lines)
    # Mostly pages about a dead worker or node, which hetero reports in a sentence. The node check
    # prints nothing itself, but Ray at times aborts while it retires so short-lived a process.
    is_rays = source in ("raylet", "autoscaler") or batch.get("task_name") == INSPECTION_TASK
    for line in lines:
        if is_rays:
            logger.info("%s: %s", source, line)
        else:
            # A module's own prints: at the level that shows where logging was never set up.
            logger.warning("(worker pid %s) %s", source, line)
