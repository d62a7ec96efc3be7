"""What a driver is to run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
        from hetero.actors.cluster import current_resources, would_embed  # which imports Ray

        if would_embed(address):
            self.schedule(current_resources(address))
