"""Frees the reservation of a pipeline whose process, itself a Ray worker, was killed.

Ray frees a placement group only when its whole job ends, which suffices for a job's driver.
"""

import contextlib
import time

import ray
from ray import cloudpickle
from ray.exceptions import ObjectLostError
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

_LOOK_SECONDS = 1.0


def remove_when_this_process_dies(group: PlacementGroup) -> None:
    if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        janitor = ray.remote(_Janitor).options(
            lifetime="detached",  # or it would die with this process
            namespace="hetero",
            num_cpus=0,
            max_restarts=-1,  # it may lose its node together with this process
            scheduling_strategy="DEFAULT",
        )
        # An object is lost with the process that made it. As bytes, Ray passes it unread, and
        # does not warn that a restart would need it.
        janitor.remote(group, cloudpickle.dumps(ray.put(None)))


class _Janitor:
    def __init__(self, group: PlacementGroup, pickled: bytes) -> None:
        lifeline = cloudpickle.loads(pickled)
        with contextlib.suppress(ObjectLostError):
            while placement_group_table(group).get("state", "REMOVED") != "REMOVED":
                time.sleep(_LOOK_SECONDS)
                ray.get(lifeline)
        remove_placement_group(group)
        ray.kill(ray.get_runtime_context().current_actor)
