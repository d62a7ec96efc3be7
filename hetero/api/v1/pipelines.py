"""Routes that plan, create, show, replace and delete pipelines."""

import asyncio
from typing import Any
from urllib.parse import quote

from starlette.responses import Response

from hetero.api.codecs.bodies import read_body
from hetero.api.openapi import OBJECT, described, json_content, list_of, reference
from hetero.api.replies import Reply, json_reply
from hetero.api.request import Request
from hetero.api.routing import Operation, Routes
from hetero.api.v1.openapi import EXAMPLE_SPEC, EXAMPLE_YAML
from hetero.errors import SpecError
from hetero.scheduler import to_json
from hetero.service.served_pipeline import ServedPipeline
from hetero.spec import PipelineSpec, parse_spec

_SPEC = json_content(reference("Spec"), example=EXAMPLE_SPEC) | {
    "application/yaml": {"schema": reference("Spec"), "example": EXAMPLE_YAML}
}
_DESCRIPTION = json_content(reference("Description"))
_RESET = described({"type": "boolean"}, "Start afresh, and discard trained or uploaded weights.")

_PLAN = Operation("pipelines", json_content(OBJECT), errors=(409, 503), body=_SPEC)
_CREATE = Operation("pipelines", _DESCRIPTION, errors=(409, 503, 504, 507), status=201, body=_SPEC)
_LIST = Operation("pipelines", json_content(list_of(reference("Description"))))
_DESCRIBE = Operation("pipelines", _DESCRIPTION)
_REPLACE = Operation(
    "pipelines", _DESCRIPTION, errors=(409, 503, 504, 507), body=_SPEC, query={"reset": _RESET}
)
_DELETE = Operation("clean up", None, errors=(409, 503, 507), status=204)

routes = Routes()


@routes.add("POST", "/v1/plan", _PLAN)
async def plan(request: Request) -> Reply:
    """Show where a spec's modules would run, without starting anything."""
    return json_reply(to_json(await request.service.plan(await _read_spec(request))))


@routes.add("POST", "/v1/pipelines", _CREATE)
async def create(request: Request) -> Reply:
    """Start a pipeline, and answer once it is ready. Its name is taken until it is deleted."""
    served = await request.service.create(await _read_spec(request))
    location = f"/v1/pipelines/{quote(served.name)}"
    return json_reply(await _description(served), 201, {"Location": location})


@routes.add("GET", "/v1/pipelines", _LIST)
async def list_(request: Request) -> Reply:
    """Describe every pipeline."""
    pipelines = request.service.pipelines
    descriptions = (_description(pipelines[name]) for name in sorted(pipelines))
    return json_reply(await asyncio.gather(*descriptions))


@routes.add("GET", "/v1/pipelines/{name}", _DESCRIBE)
async def describe(request: Request) -> Reply:
    """Describe one pipeline: its state, step, spec, plan and workers."""
    return json_reply(await _description(request.pipeline()))


@routes.add("PUT", "/v1/pipelines/{name}", _REPLACE)
async def replace(request: Request) -> Reply:
    """Start the new spec beside the old one and switch to it.

    It keeps the weights, the optimizer's state, the step and the idempotency keys. An edit that
    cannot keep trained or uploaded weights is refused, unless it asks to `reset`.
    """
    name = request.pipeline().name
    spec = await _read_spec(request)
    if spec.name != name:
        raise SpecError(
            f"the spec is named '{spec.name}' but the path says '{name}'; make them agree", "name"
        )
    served = await request.service.replace(spec, request.query.get("reset", False))
    return json_reply(await _description(served))


@routes.add("DELETE", "/v1/pipelines/{name}", _DELETE)
async def delete(request: Request) -> Response:
    """Finish a pipeline's requests in hand, stop its workers and forget its weights."""
    await request.service.delete(request.path_params["name"])
    return Response(status_code=204)


async def _read_spec(request: Request) -> PipelineSpec:
    settings = request.service.settings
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
