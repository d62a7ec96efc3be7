"""Routes that plan, create, show, replace and delete pipelines."""

import asyncio
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from hetero.api.codecs.bodies import read_body
from hetero.api.openapi import (
    ACCESS_ERRORS,
    BODY_ERRORS,
    NAME,
    json_content,
    list_of,
    operation,
    reference,
)
from hetero.api.routing import StrictRoute, json_response, query_of, service_of
from hetero.api.v1.openapi import EXAMPLE_SPEC, EXAMPLE_YAML
from hetero.errors import SpecError
from hetero.scheduler import to_json
from hetero.service.served_pipeline import ServedPipeline
from hetero.spec import PipelineSpec, parse_spec

_SPEC = json_content(reference("Spec"), example=EXAMPLE_SPEC) | {
    "application/yaml": {"schema": reference("Spec"), "example": EXAMPLE_YAML}
}
_DESCRIPTION = json_content(reference("Description"))
_RESET = {
    "name": "reset",
    "in": "query",
    "description": "Start afresh, and discard trained or uploaded weights.",
    "schema": {"type": "boolean"},
}

router = APIRouter(route_class=StrictRoute, tags=["pipelines"])
clean_up_router = APIRouter(route_class=StrictRoute, tags=["clean up"])


@router.post(
    "/v1/plan",
    openapi_extra=operation(json_content({"type": "object"}), *BODY_ERRORS, 409, 503, body=_SPEC),
)
async def plan(request: Request) -> Response:
    """Show where a spec's modules would run, without starting anything."""
    spec = await _read_spec(request)
    return json_response(to_json(await service_of(request).plan(spec)))


@router.post(
    "/v1/pipelines",
    status_code=201,
    openapi_extra=operation(_DESCRIPTION, *BODY_ERRORS, 409, 503, 504, 507, status=201, body=_SPEC),
)
async def create(request: Request) -> Response:
    """Start a pipeline, and answer once it is ready. Its name is taken until it is deleted."""
    served = await service_of(request).create(await _read_spec(request))
    response = json_response(await _description(served), 201)
    response.headers["Location"] = f"/v1/pipelines/{quote(served.name)}"
    return response


@router.get(
    "/v1/pipelines",
    name="list",
    openapi_extra=operation(json_content(list_of(reference("Description"))), *ACCESS_ERRORS),
)
async def list_all(request: Request) -> Response:
    """Describe every pipeline."""
    pipelines = service_of(request).pipelines
    each = (_description(pipelines[name]) for name in sorted(pipelines))
    return json_response(await asyncio.gather(*each))


@router.get(
    "/v1/pipelines/{name}",
    openapi_extra=operation(_DESCRIPTION, *ACCESS_ERRORS, 404, parameters=(NAME,)),
)
async def describe(request: Request) -> Response:
    """Describe one pipeline: its state, step, spec, plan and workers."""
    served = service_of(request).get(request.path_params["name"])
    return json_response(await _description(served))


@router.put(
    "/v1/pipelines/{name}",
    openapi_extra=operation(
        _DESCRIPTION, *BODY_ERRORS, 404, 409, 503, 504, 507, body=_SPEC, parameters=(NAME, _RESET)
    ),
)
async def replace(request: Request) -> Response:
    """Start the new spec beside the old one and switch to it.

    It keeps the weights, the optimizer's state, the step and the idempotency keys. An edit that
    cannot keep trained or uploaded weights is refused, unless it asks to `reset`.
    """
    service = service_of(request)
    name = service.get(request.path_params["name"]).name
    spec = await _read_spec(request)
    if spec.name != name:
        raise SpecError(
            f"the spec is named '{spec.name}' but the path says '{name}'; make them agree", "name"
        )
    served = await service.replace(spec, query_of(request).get("reset", False))
    return json_response(await _description(served))


@clean_up_router.delete(
    "/v1/pipelines/{name}",
    status_code=204,
    openapi_extra=operation(
        None, *ACCESS_ERRORS, 404, 409, 503, 507, status=204, parameters=(NAME,)
    ),
)
async def delete(request: Request) -> Response:
    """Finish a pipeline's requests in hand, stop its workers and forget its weights."""
    await service_of(request).delete(request.path_params["name"])
    return Response(status_code=204)


async def _read_spec(request: Request) -> PipelineSpec:
    settings = service_of(request).settings
    body = bytes(await read_body(request, "max_spec_bytes"))
    return await asyncio.to_thread(
        parse_spec, body, max_depth=settings.max_depth, max_aliases=settings.max_aliases
    )


async def _description(served: ServedPipeline) -> dict[str, Any]:
    pipeline, digest = served.pipeline, await served.weights_digest()
    return {
        "name": served.name,
        "state": served.state,
        "failure": served.failure,
        "step": served.step,
        "weights_digest": digest,
        "spec": served.spec.model_dump(mode="json"),
        "plan": None if pipeline is None else to_json(pipeline.plan),
        "workers": [] if pipeline is None else pipeline.workers(),
    }
