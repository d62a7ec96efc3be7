"""The one placement group that holds a pipeline's share of the cluster."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hetero.actors.janitor import remove_when_this_process_dies
from hetero.errors import PlacementError, summarize
from hetero.scheduler.bundles import WHOLE, exact_in_ray, to_units
from hetero.scheduler.gpus import shares_to_block
from hetero.scheduler.plan import Bundle, Node, Replica

logger = logging.getLogger(__name__)

Demand = list[tuple[dict[str, float], dict[str, str]]]
"""Each bundle's resources, and the labels that its node must have."""

_RESERVE_SECONDS = 4.0
_BLOCK_SECONDS = 1.0
_RELEASE_SECONDS = 5.0

has_reserved = threading.Event()
"""Set once the cluster has granted this process a reservation."""


class NotGrantedError(PlacementError):
    """The plan fitted when it was made, so a new one may fare better."""


class Claim:
    """A placement group, granted or pending."""

    def __init__(self, wanted: Demand) -> None:
        try:
            self._group = placement_group(
                [amounts for amounts, _ in wanted],
                bundle_label_selector=[selector for _, selector in wanted],
            )
        except ValueError as error:
            raise PlacementError(
                f"Ray refuses what the workers ask for ({summarize(error)}); correct `workers`",
                "workers",
            ) from None
        remove_when_this_process_dies(self._group)

    def is_granted(self) -> bool:
        return self._state() == "CREATED"

    def wait(self, seconds: float) -> bool:
        return self._group.wait(seconds)

    def release(self) -> None:
        """Returns once the cluster shows the resources as free, so that they can be planned."""
        if ray.is_initialized():
            # On a thread, since Ray's calls take no deadline, and wait a minute for a dead head.
            removal = threading.Thread(target=self._remove, name="hetero-release", daemon=True)
            removal.start()
            removal.join(_RELEASE_SECONDS + 1)
            if removal.is_alive():
                logger.warning("Ray does not answer, so a reservation was not given back")

    def _remove(self) -> None:
        give_up = time.monotonic() + _RELEASE_SECONDS
        try:
            remove_placement_group(self._group)
            while time.monotonic() < give_up and self._is_held():
                time.sleep(0.02)
        except Exception as error:  # Ray has many names for a session that is gone
            logger.warning("a reservation was not given back: %s", summarize(error))

    def _state(self) -> str:
        return placement_group_table(self._group).get("state", "REMOVED")

    def _is_held(self) -> bool:
        if self._state() != "REMOVED":
            return True
        return any(self._group.id.hex() in name for name in ray.available_resources())


class Reservation(Claim):
    """All of the bundles, each on its planned node, or none."""

    def __init__(self, bundles: Sequence[Bundle], nodes: Sequence[Node]) -> None:
        self._nodes = {bundle.node for bundle in bundles}
        with contextlib.ExitStack() as on_failure:
            with _blocking_fuller_gpus(bundles, nodes):
                super().__init__(_demand_for(bundles))
                on_failure.callback(self.release)
                self.wait(_BLOCK_SECONDS)
            if not self.wait(_RESERVE_SECONDS - _BLOCK_SECONDS):  # Ray would wait for ever
                cpus, gpus = sum(b.cpus for b in bundles), sum(b.gpus for b in bundles)
                raise NotGrantedError(
                    f"the cluster did not grant {cpus:g} CPUs and {gpus:g} GPUs within "
                    f"{_RESERVE_SECONDS:g} s, as other work took them first or a node does not "
                    "answer; try again"
                )
            on_failure.pop_all()
        has_reserved.set()

    def options_for(self, replica: Replica) -> dict[str, Any]:
        """The options of an actor that takes this replica's place."""
        return {
            "num_cpus": _exact(replica.cpus),
            "num_gpus": _exact(replica.gpus),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, replica.bundle),
        }

    def lost_nodes(self) -> set[str]:
        return self._nodes - {node["NodeID"] for node in ray.nodes() if node["Alive"]}


@contextlib.contextmanager
def _blocking_fuller_gpus(bundles: Sequence[Bundle], nodes: Sequence[Node]) -> Iterator[None]:
    """Steers fractions to the emptiest GPUs. If the cluster has changed, Ray chooses."""
    on_gpus = [bundle for bundle in bundles if bundle.gpus]
    blocks = [
        Bundle(node.id, 0.0, share)
        for node in nodes
        for share in shares_to_block(node, [bundle for bundle in on_gpus if bundle.node == node.id])
    ]
    if not blocks:
        yield
        return
    claim = Claim(_demand_for(blocks))
    try:
        claim.wait(_BLOCK_SECONDS)
        yield
    finally:
        claim.release()


def _demand_for(bundles: Sequence[Bundle]) -> Demand:
    return [(_amounts(bundle), {"ray.io/node-id": bundle.node}) for bundle in bundles]


def _amounts(bundle: Bundle) -> dict[str, float]:
    amounts = {"CPU": bundle.cpus, "GPU": bundle.gpus}
    return {name: _exact(amount) for name, amount in amounts.items() if amount}


def _exact(amount: float) -> float:
    return exact_in_ray(to_units(amount), -1) / WHOLE
