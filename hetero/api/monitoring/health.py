"""Health checks. They need no token, so they name no pipeline."""

from fastapi import APIRouter, Request, Response

from hetero.actors.head_watch import head
from hetero.api.openapi import (
    TEXT,
    json_content,
    object_schema,
    operation,
)
from hetero.api.routing import StrictRoute, json_response, service_of
from hetero.errors import UnavailableError

_STATUS = json_content(object_schema({"status": TEXT}))

router = APIRouter(route_class=StrictRoute, tags=["monitoring"])


@router.get("/healthz", openapi_extra=operation(_STATUS, 422))
async def alive(request: Request) -> Response:
    """The server is alive."""
    return json_response({"status": "alive"})


@router.get("/readyz", openapi_extra=operation(_STATUS, 422, 503))
async def ready(request: Request) -> Response:
    """Ray's head answers, and every pipeline is ready."""
    if head.fault:
        raise UnavailableError("Ray's head does not answer; check the head and the network to it")
    if not service_of(request).ready:
        raise UnavailableError(
            "a pipeline is recovering or has failed; GET /v1/pipelines says which, and why"
        )
    return json_response({"status": "ready"})
