"""The routes under /v2."""

from collections.abc import Awaitable, Callable
from functools import partial

import orjson
from fastapi import APIRouter, Request, Response

from hetero.api.codecs.bodies import off_loop, read_body
from hetero.api.middleware.budgets import reserve_answer
from hetero.api.openapi import Schema
from hetero.api.routing import LeanRoute, header, service_of, unless_client_leaves
from hetero.api.v1.codec import admit_texts, size_of_answer
from hetero.api.v2 import metadata, openapi
from hetero.api.v2.binary import HEADER_LENGTH
from hetero.api.v2.decoding import decode_request, padding_for, parse_header_length
from hetero.api.v2.encoding import encode_response, outputs_to_compute
from hetero.api.v2.response import InferenceResponse
from hetero.errors import NotFoundError
from hetero.service.served_pipeline import ServedPipeline

Endpoint = Callable[[Request], Awaitable[Response]]

NOT_READY = 400
"""The protocol answers a health question with 200 for yes and 4xx for no."""

router = APIRouter(prefix="/v2", route_class=LeanRoute, tags=["Open Inference Protocol"])


def model_route(method: str, suffix: str, described: Schema) -> Callable[[Endpoint], Endpoint]:
    """Every route of a model exists with and without its version."""

    def register(endpoint: Endpoint) -> Endpoint:
        add = partial(router.add_api_route, endpoint=endpoint, methods=[method])
        add("/models/{name}" + suffix, openapi_extra=described)
        add(
            "/models/{name}/versions/{version}" + suffix,
            openapi_extra=openapi.with_version(described),
        )
        return endpoint

    return register


@model_route("POST", "/infer", openapi.INFER)
async def infer(request: Request) -> Response:
    """Run a pipeline. Tensors may be JSON or binary, and either body may be gzip or deflate."""
    service, served = service_of(request), _model(request)
    served.check_room()
    header_length = parse_header_length(header(request, HEADER_LENGTH.encode()))
    padding = padding_for(header_length)
    body = memoryview(await read_body(request, padding=padding))[padding:]
    max_depth, admit = service.settings.max_depth, partial(admit_texts, request, served.spec)
    asked, inputs = await off_loop(len(body), decode_request, body, header_length, max_depth, admit)
    wanted = outputs_to_compute(asked, served.spec.outputs)
    timeout = asked.parameters.timeout / 1e6 or None
    outputs = await unless_client_leaves(
        request, service.infer(served.name, inputs, wanted, timeout)
    )

    def respond() -> Response:
        json, binary_parts = encode_response(served.name, asked, outputs)
        return InferenceResponse(json, binary_parts, header(request, b"accept-encoding"))

    size = size_of_answer(service.settings, outputs) + len(asked.id or "")
    reserve_answer(request, size)
    return await off_loop(size, respond)


@router.get("", openapi_extra=openapi.SERVER)
@router.get("/", include_in_schema=False)
async def server_metadata(request: Request) -> Response:
    """The server's name, version and extensions."""
    return _json(metadata.SERVER)


@router.get("/health/live", openapi_extra=openapi.HEALTH)
async def server_live(request: Request) -> Response:
    """200 while the server answers."""
    return _json({"live": True})


@router.get("/health/ready", openapi_extra=openapi.HEALTH)
async def server_ready(request: Request) -> Response:
    """200 if every pipeline is ready."""
    ready = service_of(request).ready
    return _json({"ready": ready}, 200 if ready else NOT_READY)


@router.post("/repository/index", openapi_extra=openapi.INDEX)
async def repository_index(request: Request) -> Response:
    """Every pipeline and its state. With the body `{"ready": true}`, only those that are ready."""
    body = await read_body(request, "max_spec_bytes")
    return _json(metadata.index(service_of(request).pipelines.values(), body))


@router.get("/models/stats", openapi_extra=openapi.SERVER)
async def all_statistics(request: Request) -> Response:
    """Request counts and times of every pipeline."""
    return _json(metadata.statistics(service_of(request).pipelines.values()))


@model_route("GET", "/stats", openapi.MODEL)
async def model_statistics(request: Request) -> Response:
    """Request counts and times of one pipeline."""
    return _json(metadata.statistics([_model(request)]))


@model_route("GET", "", openapi.MODEL)
async def model_metadata(request: Request) -> Response:
    """The names, datatypes and shapes of a pipeline's inputs and outputs."""
    return _json(await metadata.describe(_model(request)))


@model_route("GET", "/config", openapi.MODEL)
async def model_configuration(request: Request) -> Response:
    """A pipeline in the form of a Triton model configuration."""
    return _json(await metadata.configuration(_model(request)))


@model_route("GET", "/ready", openapi.MODEL_HEALTH)
async def model_ready(request: Request) -> Response:
    """200 if the pipeline is ready."""
    served = _model(request)
    ready = served.state == "ready"
    return _json({"name": served.name, "ready": ready}, 200 if ready else NOT_READY)


def _model(request: Request) -> ServedPipeline:
    served = service_of(request).get(request.path_params["name"])
    version = request.path_params.get("version", metadata.VERSION)
    if version != metadata.VERSION:
        raise NotFoundError(
            f"model '{served.name}' has no version '{version}'; "
            f"use '{metadata.VERSION}', or leave the version out"
        )
    return served


def _json(content: object, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")
