"""The routes under /v2."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from hetero.api.codecs.bodies import off_loop, read_body
from hetero.api.codecs.limits import admit_texts, size_of_answer
from hetero.api.codecs.replies import ReplyResponse
from hetero.api.middleware.budgets import reserve_answer
from hetero.api.openapi import Schema
from hetero.api.routing import StrictRoute, header, json_response, service_of, unless_client_leaves
from hetero.api.v2 import metadata, openapi
from hetero.api.v2.codec import InferCodec
from hetero.api.v2.encoding import outputs_to_compute
from hetero.errors import NotFoundError
from hetero.service.served_pipeline import ServedPipeline

Endpoint = Callable[[Request], Awaitable[Response]]

NOT_READY = 400
"""The protocol answers a health question with 200 for yes and 4xx for no."""

router = APIRouter(prefix="/v2", route_class=StrictRoute, tags=["Open Inference Protocol"])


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
    served.check_capacity()
    codec = InferCodec(partial(header, request), service.settings.max_depth)
    body = await read_body(request, padding=codec.padding)
    admit = partial(admit_texts, request, served.spec)
    asked, inputs = await off_loop(len(body), codec.decode, body, served.spec, admit)
    wanted = outputs_to_compute(asked, served.spec.outputs)
    timeout = asked.parameters.timeout / 1e6 or None
    served = service.get(served.name)  # it may have been replaced while the body was read
    outputs = await unless_client_leaves(request, served.infer(inputs, wanted, timeout))
    size = size_of_answer(service.settings, outputs) + len(asked.id or "")
    reserve_answer(request, size)
    return ReplyResponse(await off_loop(size, codec.encode, served.name, asked, outputs))


@router.get("", openapi_extra=openapi.SERVER)
@router.get("/", include_in_schema=False)
async def server_metadata(request: Request) -> Response:
    """The server's name, version and extensions."""
    return json_response(metadata.SERVER)


@router.get("/health/live", openapi_extra=openapi.HEALTH)
async def server_live(request: Request) -> Response:
    """200 while the server answers."""
    return json_response({"live": True})


@router.get("/health/ready", openapi_extra=openapi.HEALTH)
async def server_ready(request: Request) -> Response:
    """200 if every pipeline is ready."""
    ready = service_of(request).ready
    return json_response({"ready": ready}, 200 if ready else NOT_READY)


@router.post("/repository/index", openapi_extra=openapi.INDEX)
async def repository_index(request: Request) -> Response:
    """Every pipeline and its state. With the body `{"ready": true}`, only those that are ready."""
    body = await read_body(request, "max_spec_bytes")
    return json_response(metadata.index(service_of(request).pipelines.values(), body))


@router.get("/models/stats", openapi_extra=openapi.SERVER)
async def all_statistics(request: Request) -> Response:
    """Request counts and times of every pipeline, and the metadata of one named `stats`."""
    pipelines = service_of(request).pipelines
    document = metadata.statistics(pipelines.values())
    if (namesake := pipelines.get("stats")) and namesake.pipeline:
        document |= await metadata.describe(namesake)
    return json_response(document)


@model_route("GET", "/stats", openapi.MODEL)
async def model_statistics(request: Request) -> Response:
    """Request counts and times of one pipeline."""
    return json_response(metadata.statistics([_model(request)]))


@model_route("GET", "", openapi.MODEL)
async def model_metadata(request: Request) -> Response:
    """The names, datatypes and shapes of a pipeline's inputs and outputs."""
    return json_response(await metadata.describe(_model(request)))


@model_route("GET", "/config", openapi.MODEL)
async def model_configuration(request: Request) -> Response:
    """A pipeline in the form of a Triton model configuration."""
    return json_response(await metadata.configuration(_model(request)))


@model_route("GET", "/ready", openapi.MODEL_HEALTH)
async def model_ready(request: Request) -> Response:
    """200 if the pipeline is ready."""
    served = _model(request)
    ready = served.state == "ready"
    return json_response({"name": served.name, "ready": ready}, 200 if ready else NOT_READY)


def _model(request: Request) -> ServedPipeline:
    served = service_of(request).get(request.path_params["name"])
    version = request.path_params.get("version", metadata.VERSION)
    if version != metadata.VERSION:
        raise NotFoundError(
            f"model '{served.name}' has no version '{version}'; "
            f"use '{metadata.VERSION}', or leave the version out"
        )
    return served
