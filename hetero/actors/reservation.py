"""The one placement group that holds a pipeline's share of the cluster."""

import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hetero.errors import PlacementError
from hetero.scheduler.plan import Bundle, Replica

_RESERVE_SECONDS = 4.0
_RELEASE_SECONDS = 5.0


class Reservation:
    """All of the bundles, each on its planned node, or none."""

    def __init__(self, bundles: Sequence[Bundle]) -> None:
        self._nodes = {bundle.node for bundle in bundles}
        self._group = placement_group(
            [_amounts(bundle) for bundle in bundles],
            bundle_label_selector=[{"ray.io/node-id": bundle.node} for bundle in bundles],
        )
        try:
            # Ray would wait for ever. The plan did fit, so someone else was quicker.
            if not self._group.wait(_RESERVE_SECONDS):
                cpus, gpus = sum(b.cpus for b in bundles), sum(b.gpus for b in bundles)
                raise PlacementError(
                    f"the cluster did not grant {cpus:g} CPUs and {gpus:g} GPUs within "
                    f"{_RESERVE_SECONDS:g} s, as other work holds them; free some and try again"
                )
        except BaseException:
            self.release()
            raise

    def options_for(self, replica: Replica) -> dict[str, Any]:
        """The options of an actor that takes this replica's place."""
        return {
            "num_cpus": replica.cpus,
            "num_gpus": replica.gpus,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, replica.bundle),
        }

    def lost_nodes(self) -> set[str]:
        return self._nodes - {node["NodeID"] for node in ray.nodes() if node["Alive"]}

    def release(self) -> None:
        """Returns once the cluster shows the resources as free, so that they can be planned."""
        remove_placement_group(self._group)
        give_up = time.monotonic() + _RELEASE_SECONDS
        while self._is_held() and time.monotonic() < give_up:
            time.sleep(0.02)

    def _is_held(self) -> bool:
        if placement_group_table(self._group).get("state", "REMOVED") != "REMOVED":
            return True
        return any(self._group.id.hex() in name for name in ray.available_resources())


def _amounts(bundle: Bundle) -> dict[str, float]:
    return {name: amount for name, amount in [("CPU", bundle.cpus), ("GPU", bundle.gpus)] if amount}
