"""What a driver is to run, and the plan for it on the cluster as it is now."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hetero.actors.autoscaling import WaitLimits, wait_for_room
from hetero.actors.cluster import Connection, current_resources, would_embed
from hetero.scheduler import Plan, Resources, WorkerRequest
from hetero.worker.worker import Worker


@dataclass(frozen=True)
class Deployment:
    """A pipeline or a split model, as far as the driver needs to know it."""

    label: str  # in messages, such as "pipeline 'digits'"
    requests: Sequence[WorkerRequest]
    fallback: str | None
    schedule: Callable[[Resources], Plan]
    set_up: Callable[[Plan, Worker], None] | None = None  # pickled, and run in each new actor

    def check_fits_here(self, address: str | None) -> None:
        """Refuse at once what an embedded Ray would have no room for, since it is slow to start."""
        if would_embed(address):
            self.schedule(current_resources(address))


class Placement:
    """`plan` is the latest that fitted. Its workers and stages stay; their nodes may change."""

    plan: Plan

    def __init__(self, deployment: Deployment, connection: Connection, shared_memory: bool) -> None:
        self.deployment = deployment
        self._connection = connection
        self._shared_memory = shared_memory

    def find(self, limits: WaitLimits) -> Plan:
        wanted = self.deployment
        self.plan = wait_for_room(
            self._connection, wanted.label, wanted.requests, wanted.fallback, self._fit, limits
        )
        return self.plan

    def _fit(self, resources: Resources) -> Plan:
        if not self._shared_memory:
            resources = replace(resources, shared_memory=False)
        return self.deployment.schedule(resources)
