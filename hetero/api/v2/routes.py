"""The routes under /v2."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from hetero.api.codecs.bodies import read_body
from hetero.api.codecs.inference import decode_inputs, encode_answer
from hetero.api.replies import Reply, json_reply
from hetero.api.request import Request
from hetero.api.routing import Endpoint, Operation, Routes
from hetero.api.v2 import metadata, openapi
from hetero.api.v2.decoding import decode_infer
from hetero.api.v2.encoding import encode_infer, outputs_to_compute
from hetero.errors import NotFoundError
from hetero.service.served_pipeline import ServedPipeline

NOT_READY = 400
"""The protocol answers a health question with 200 for yes and 4xx for no."""

routes = Routes()


def model_route(method: str, suffix: str, operation: Operation) -> Callable[[Endpoint], Endpoint]:
    """Every route of a model exists with and without its version."""

    def register(endpoint: Endpoint) -> Endpoint:
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes.add(method, model + suffix, operation)(endpoint)
        return endpoint

    return register


@model_route("POST", "/infer", openapi.INFER)
async def infer(request: Request) -> Reply:
    """Run a pipeline. Tensors may be JSON or binary, and either body may be gzip or deflate."""
    declared = _model(request).spec.outputs
    header, inputs = await decode_inputs(request, decode_infer)
    timeout = header.parameters.timeout / 1e6 or None
    work = request.pipeline().infer(inputs, outputs_to_compute(header, declared), timeout)
    outputs = await request.unless_client_leaves(work)
    return await encode_answer(
        request, outputs, partial(encode_infer, header), other_bytes=len(header.id or "")
    )


@routes.add("GET", "/v2", openapi.SERVER)
@routes.add("GET", "/v2/", replace(openapi.SERVER, tag=None))
async def server_metadata(request: Request) -> Reply:
    """The server's name, version and extensions."""
    return json_reply(metadata.SERVER)


@routes.add("GET", "/v2/health/live", openapi.HEALTH)
async def server_live(request: Request) -> Reply:
    """200 while the server answers."""
    return json_reply({"live": True})


@routes.add("GET", "/v2/health/ready", openapi.HEALTH)
async def server_ready(request: Request) -> Reply:
    """200 if every pipeline is ready."""
    ready = request.service.ready
    return json_reply({"ready": ready}, 200 if ready else NOT_READY)


@routes.add("POST", "/v2/repository/index", openapi.INDEX)
async def repository_index(request: Request) -> Reply:
    """Every pipeline and its state. With the body `{"ready": true}`, only those that are ready."""
    body = await read_body(request, "max_spec_bytes")
    return json_reply(metadata.index(request.service.pipelines.values(), body))


@routes.add("GET", "/v2/models/stats", openapi.SERVER)
async def all_statistics(request: Request) -> Reply:
    """Request counts and times of every pipeline, and the metadata of one named `stats`."""
    pipelines = request.service.pipelines
    document = metadata.statistics(pipelines.values())
    if (namesake := pipelines.get("stats")) and namesake.pipeline:
        document |= await metadata.describe(namesake)
    return json_reply(document)


@model_route("GET", "/stats", openapi.MODEL)
async def model_statistics(request: Request) -> Reply:
    """Request counts and times of one pipeline."""
    return json_reply(metadata.statistics([_model(request)]))


@model_route("GET", "", openapi.MODEL)
async def model_metadata(request: Request) -> Reply:
    """The names, datatypes and shapes of a pipeline's inputs and outputs."""
    return json_reply(await metadata.describe(_model(request)))


@model_route("GET", "/config", openapi.MODEL)
async def model_configuration(request: Request) -> Reply:
    """A pipeline in the form of a Triton model configuration."""
    return json_reply(await metadata.configuration(_model(request)))


@model_route("GET", "/ready", openapi.MODEL_HEALTH)
async def model_ready(request: Request) -> Reply:
    """200 if the pipeline is ready."""
    served = _model(request)
    ready = served.state == "ready"
    return json_reply({"name": served.name, "ready": ready}, 200 if ready else NOT_READY)


def _model(request: Request) -> ServedPipeline:
    served = request.pipeline()
    version = request.path_params.get("version", metadata.VERSION)
    if version != metadata.VERSION:
        raise NotFoundError(
            f"model '{served.name}' has no version '{version}'; "
            f"use '{metadata.VERSION}', or leave the version out"
        )
    return served
