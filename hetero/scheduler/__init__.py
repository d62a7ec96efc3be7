"""Planning, which is pure: a spec and a cluster's resources in, plain data out."""

from hetero.scheduler.bundles import WorkerRequest, demand
from hetero.scheduler.drawing import to_svg
from hetero.scheduler.placement import place
from hetero.scheduler.plan import Plan, Resources, fallback_notes, to_json, to_table
from hetero.scheduler.scheduling import schedule, worker_requests

__all__ = [
    "Plan",
    "Resources",
    "WorkerRequest",
    "demand",
    "fallback_notes",
    "place",
    "schedule",
    "to_json",
    "to_svg",
    "to_table",
    "worker_requests",
]
