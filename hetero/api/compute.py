"""Routes that compute: run and train."""

from fastapi import APIRouter, Request, Response

from hetero.api import openapi
from hetero.api.messages import JSON, RUN_READER, TRAIN_READER, write_answer
from hetero.api.routing import LeanRoute, header, service_of, unless_client_leaves
from hetero.data import dump_json
from hetero.errors import ConflictError, InputError

MAX_KEY_LENGTH = 255

router = APIRouter(route_class=LeanRoute, tags=["compute"])


@router.post("/v1/pipelines/{name}/run", openapi_extra=openapi.RUN)
async def run(request: Request) -> Response:
    """Compute the outputs and, if asked, the gradients of one output with respect to inputs."""
    options, inputs = await RUN_READER.read(request)
    service, name = service_of(request), request.path_params["name"]
    if options.gradients is None:
        outputs = await unless_client_leaves(request, service.infer(name, inputs, options.outputs))
        return await write_answer(request, {"outputs": outputs})
    of, wrt = options.gradients.of, list(dict.fromkeys(options.gradients.wrt))
    work = service.gradients(name, inputs, of, wrt, options.outputs)
    outputs, gradients = await unless_client_leaves(request, work)
    return await write_answer(request, {"outputs": outputs, "gradients": gradients})


@router.post("/v1/pipelines/{name}/train", openapi_extra=openapi.TRAIN)
async def train(request: Request) -> Response:
    """Take one optimizer step on this batch. A step that fails changes nothing."""
    key = header(request, b"idempotency-key")
    if key is not None and not 0 < len(_as_written(key)) <= MAX_KEY_LENGTH:
        raise InputError(
            f"Idempotency-Key must have 1 to {MAX_KEY_LENGTH} characters; a UUID will do",
            "Idempotency-Key",
        )
    options, inputs = await TRAIN_READER.read(request)
    name = request.path_params["name"]
    work = service_of(request).train(name, inputs, options.micro_batches, key)
    try:
        return Response(dump_json(await unless_client_leaves(request, work)), media_type=JSON)
    except ConflictError as error:
        message = str(error).replace(f"'{key}'", f"'{_as_written(key or '')}'")
        raise ConflictError(message, error.field) from None


def _as_written(key: str) -> str:
    """A key is stored as its bytes in Latin-1, and a person reads them as UTF-8."""
    return key.encode("latin-1").decode(errors="replace")
