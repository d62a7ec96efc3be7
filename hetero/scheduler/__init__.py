"""Planning, which is pure: a spec and a cluster's resources in, plain data out."""

from hetero.scheduler.bundles import WorkerRequest, demand
from hetero.scheduler.placement import place
from hetero.scheduler.plan import Plan, Resources
from hetero.scheduler.scheduling import schedule, worker_requests

__all__ = [
    "Plan",
    "Resources",
    "WorkerRequest",
    "demand",
    "place",
    "schedule",
    "worker_requests",
]
