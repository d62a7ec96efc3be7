"""Health checks. They need no token, so they name no pipeline."""

from hetero.actors.head_watch import head
from hetero.api.openapi import TEXT, described, json_content, object_schema
from hetero.api.replies import Reply, json_reply
from hetero.api.request import Request
from hetero.api.routing import Operation, Routes
from hetero.errors import UnavailableError

_STATUS = json_content(object_schema({"status": TEXT}))
_ANY = described({"type": "boolean"}, "One ready pipeline is enough, as for a load balancer.")

routes = Routes()


@routes.add("GET", "/healthz", Operation("monitoring", _STATUS))
async def alive(request: Request) -> Reply:
    """The server is alive."""
    return json_reply({"status": "alive"})


@routes.add("GET", "/readyz", Operation("monitoring", _STATUS, errors=(503,), query={"any": _ANY}))
async def ready(request: Request) -> Reply:
    """Ray's head answers, and every pipeline is ready, or with `any` one of them."""
    if head.fault:
        raise UnavailableError("Ray's head does not answer; check the head and the network to it")
    service = request.service
    if not (service.ready or (request.query.get("any") and service.has_ready_pipeline)):
        raise UnavailableError(
            "a pipeline is recovering or has failed; GET /v1/pipelines says which, and why"
        )
    return json_reply({"status": "ready"})
