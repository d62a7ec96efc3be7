"""Routes that compute: run and train."""

import json
from functools import partial

from fastapi import APIRouter, Request, Response

from hetero.api.codecs.bodies import off_loop, read_body
from hetero.api.codecs.limits import admit_texts, size_of_answer
from hetero.api.codecs.replies import ReplyResponse
from hetero.api.codecs.uploads import MULTIPART
from hetero.api.middleware.budgets import reserve_answer
from hetero.api.openapi import (
    BINARY,
    BODY_ERRORS,
    NAME,
    TEXT,
    json_content,
    list_of,
    object_schema,
    operation,
    parameter,
)
from hetero.api.routing import (
    StrictRoute,
    header,
    json_response,
    query_of,
    service_of,
    unless_client_leaves,
)
from hetero.api.v1.codec import Codec, RunCodec, TrainCodec
from hetero.api.v1.messages import MAX_MICRO_BATCHES, B
from hetero.api.v1.openapi import EXAMPLE_INPUTS
from hetero.data.safetensors_bytes import SAFETENSORS
from hetero.errors import ConflictError, InputError
from hetero.service.signatures import Values

MAX_KEY_LENGTH = 255

_NAMES = list_of(TEXT) | {"minItems": 1}
_NUMBER = {"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}
_MICRO_BATCHES = {"type": "integer", "minimum": 1, "maximum": MAX_MICRO_BATCHES}
_TENSORS = {
    "type": "object",
    "description": 'Nested lists by name. "NaN", "Infinity" and "-Infinity" count as numbers.',
}
_SAFETENSORS = {SAFETENSORS: BINARY}
_FORM = {
    "type": "object",
    "description": "A field for each input and row. Those shown are the example pipeline's.",
    "properties": {
        name: TEXT | {"example": json.dumps(rows)} for name, rows in EXAMPLE_INPUTS.items()
    },
}
_UPLOADS = {MULTIPART: {"schema": _FORM}, "application/octet-stream": BINARY}
_IN_QUERY = "In place of the JSON key, as for a safetensors body: "

_RUN = operation(
    json_content(object_schema({"outputs": _TENSORS}, gradients=_TENSORS)) | _SAFETENSORS,
    *(*BODY_ERRORS, 404, 503, 504),
    body=json_content(
        object_schema(
            {"inputs": _TENSORS},
            outputs=_NAMES,
            gradients=object_schema({"of": TEXT, "wrt": _NAMES}),
        ),
        outputs={"inputs": EXAMPLE_INPUTS},
        gradients={"inputs": EXAMPLE_INPUTS, "gradients": {"of": "cost", "wrt": ["x"]}},
    )
    | _SAFETENSORS
    | _UPLOADS,
    parameters=(
        NAME,
        parameter("outputs", "query", _IN_QUERY + "the outputs wanted.", _NAMES),
        parameter("of", "query", _IN_QUERY + "the output to differentiate.", TEXT),
        parameter("wrt", "query", _IN_QUERY + "whose gradients to give.", _NAMES),
    ),
)
_TRAIN = operation(
    json_content(
        object_schema({"loss": _NUMBER, "step": {"type": "integer"}}, terms={"type": "object"})
    ),
    *(*BODY_ERRORS, 404, 409, 503, 504, 507),
    body=json_content(
        object_schema({"inputs": _TENSORS}, micro_batches=_MICRO_BATCHES),
        example={"inputs": EXAMPLE_INPUTS, "micro_batches": 2},
    )
    | _SAFETENSORS
    | _UPLOADS,
    parameters=(
        NAME,
        parameter("Idempotency-Key", "header", "A step is applied once per key.", TEXT),
        parameter("micro_batches", "query", _IN_QUERY + "the parts of the batch.", _MICRO_BATCHES),
    ),
)

router = APIRouter(route_class=StrictRoute, tags=["compute"])


@router.post("/v1/pipelines/{name}/run", openapi_extra=_RUN)
async def run(request: Request) -> Response:
    """Compute the outputs and, if asked, the gradients of one output with respect to inputs."""
    service, name = service_of(request), request.path_params["name"]
    codec = RunCodec(partial(header, request), service.settings.max_depth)
    options, inputs = await _read(request, codec)
    served, gradients = service.get(name), None
    if options.gradients is None:
        outputs = await unless_client_leaves(request, served.infer(inputs, options.outputs))
    else:
        of, wrt = options.gradients.of, list(dict.fromkeys(options.gradients.wrt))
        work = served.gradients(inputs, of, wrt, options.outputs)
        outputs, gradients = await unless_client_leaves(request, work)
    size = size_of_answer(service.settings, {"outputs": outputs, "gradients": gradients or {}})
    reserve_answer(request, size)
    return ReplyResponse(await off_loop(size, codec.encode, outputs, size, gradients))


@router.post("/v1/pipelines/{name}/train", openapi_extra=_TRAIN)
async def train(request: Request) -> Response:
    """Take one optimizer step on this batch. A step that fails changes nothing."""
    key = header(request, b"idempotency-key")
    if key is not None and not 0 < len(_as_written(key)) <= MAX_KEY_LENGTH:
        raise InputError(
            f"Idempotency-Key must have 1 to {MAX_KEY_LENGTH} characters; a UUID will do",
            "Idempotency-Key",
        )
    service, name = service_of(request), request.path_params["name"]
    codec = TrainCodec(partial(header, request), service.settings.max_depth)
    options, inputs = await _read(request, codec)
    work = service.get(name).train(inputs, options.micro_batches or 1, key)
    try:
        return json_response(await unless_client_leaves(request, work))
    except ConflictError as error:
        message = str(error).replace(f"'{key}'", f"'{_as_written(key or '')}'")
        raise ConflictError(message, error.field) from None


async def _read(request: Request, codec: Codec[B]) -> tuple[B, Values]:
    """The options and the inputs. Get the pipeline again afterwards: it may have been replaced."""
    served = service_of(request).get(request.path_params["name"])
    served.check_capacity()  # under overload, refuse before paying for the body
    body = await read_body(request)
    admit = partial(admit_texts, request, served.spec)
    return await off_loop(len(body), codec.decode, body, served.spec, query_of(request), admit)


def _as_written(key: str) -> str:
    """A key is stored as its bytes in Latin-1, and a person reads them as UTF-8."""
    return key.encode("latin-1").decode(errors="replace")
