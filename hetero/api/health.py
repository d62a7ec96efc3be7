"""Health checks. They need no token, so they name no pipeline."""

from fastapi import APIRouter, Request, Response

from hetero.api import openapi
from hetero.api.messages import JSON
from hetero.api.routing import LeanRoute, service_of
from hetero.errors import UnavailableError

router = APIRouter(route_class=LeanRoute, tags=["health"])


@router.get("/healthz", openapi_extra=openapi.ALIVE)
async def alive(request: Request) -> Response:
    """The server is alive."""
    return Response(b'{"status":"alive"}', media_type=JSON)


@router.get("/readyz", openapi_extra=openapi.READY)
async def ready(request: Request) -> Response:
    """Every pipeline is ready."""
    if not service_of(request).ready:
        raise UnavailableError(
            "a pipeline is recovering or has failed; GET /v1/pipelines says which, and why"
        )
    return Response(b'{"status":"ready"}', media_type=JSON)
