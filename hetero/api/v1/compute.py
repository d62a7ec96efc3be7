"""Routes that compute: run and train."""

import json

from hetero.api.codecs.inference import decode_inputs, encode_answer
from hetero.api.codecs.uploads import MULTIPART
from hetero.api.openapi import BINARY, OBJECT, TEXT, described, json_content, list_of, object_schema
from hetero.api.replies import OCTET_STREAM, Reply, json_reply
from hetero.api.request import Request
from hetero.api.routing import Operation, Routes
from hetero.api.v1.codec import decode_run, decode_train, encode_run
from hetero.api.v1.messages import MAX_MICRO_BATCHES
from hetero.api.v1.openapi import EXAMPLE_INPUTS
from hetero.data.safetensors_bytes import SAFETENSORS
from hetero.errors import ConflictError, InputError

MAX_KEY_LENGTH = 255

_NAMES = list_of(TEXT) | {"minItems": 1}
_NUMBER = {"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}
_MICRO_BATCHES = {"type": "integer", "minimum": 1, "maximum": MAX_MICRO_BATCHES}
_TENSORS = described(
    OBJECT, 'Nested lists by name. "NaN", "Infinity" and "-Infinity" count as numbers.'
)
_FORM = {
    "type": "object",
    "description": "A field for each input and row. Those shown are the example pipeline's.",
    "properties": {
        name: TEXT | {"example": json.dumps(rows)} for name, rows in EXAMPLE_INPUTS.items()
    },
}
_OTHER_BODIES = {SAFETENSORS: BINARY, MULTIPART: {"schema": _FORM}, OCTET_STREAM: BINARY}
_IN_QUERY = "In place of the JSON key, as for a safetensors body: "

_RUN_BODY = json_content(
    object_schema(
        {"inputs": _TENSORS}, outputs=_NAMES, gradients=object_schema({"of": TEXT, "wrt": _NAMES})
    ),
    outputs={"inputs": EXAMPLE_INPUTS},
    gradients={"inputs": EXAMPLE_INPUTS, "gradients": {"of": "cost", "wrt": ["x"]}},
)
_RUN = Operation(
    "compute",
    json_content(object_schema({"outputs": _TENSORS}, gradients=_TENSORS)) | {SAFETENSORS: BINARY},
    errors=(503, 504),
    body=_RUN_BODY | _OTHER_BODIES,
    query={
        "outputs": described(_NAMES, _IN_QUERY + "the outputs wanted."),
        "of": described(TEXT, _IN_QUERY + "the output to differentiate."),
        "wrt": described(_NAMES, _IN_QUERY + "whose gradients to give."),
    },
)
_TRAIN_BODY = json_content(
    object_schema({"inputs": _TENSORS}, micro_batches=_MICRO_BATCHES),
    example={"inputs": EXAMPLE_INPUTS, "micro_batches": 2},
)
_TRAIN = Operation(
    "compute",
    json_content(
        object_schema(
            {"loss": _NUMBER, "step": {"type": "integer"}},
            terms=OBJECT,
            grad_norm=_NUMBER,
            note=TEXT,
        )
    ),
    errors=(409, 503, 504, 507),
    body=_TRAIN_BODY | _OTHER_BODIES,
    query={"micro_batches": described(_MICRO_BATCHES, _IN_QUERY + "the parts of the batch.")},
    headers={"Idempotency-Key": described(TEXT, "A step is applied once per key.")},
)

routes = Routes()


@routes.add("POST", "/v1/pipelines/{name}/run", _RUN)
async def run(request: Request) -> Reply:
    """Compute the outputs and, if asked, the gradients of one output with respect to inputs."""
    options, inputs = await decode_inputs(request, decode_run)
    served = request.pipeline()
    if options.gradients is None:
        outputs = await request.unless_client_leaves(served.infer(inputs, options.outputs))
        answer = {"outputs": outputs}
    else:
        of, wrt = options.gradients.of, list(dict.fromkeys(options.gradients.wrt))
        work = served.gradients(inputs, of, wrt, options.outputs)
        outputs, gradients = await request.unless_client_leaves(work)
        answer = {"outputs": outputs, "gradients": gradients}
    return await encode_answer(request, answer, encode_run)


@routes.add("POST", "/v1/pipelines/{name}/train", _TRAIN)
async def train(request: Request) -> Reply:
    """Take one optimizer step on this batch. A step that fails changes nothing."""
    request.service.check_may_change()
    key = request.header(b"idempotency-key") if b"idempotency-key" in request.headers else None
    if key is not None and not 0 < len(_as_written(key)) <= MAX_KEY_LENGTH:
        raise InputError(
            f"Idempotency-Key must have 1 to {MAX_KEY_LENGTH} characters; a UUID will do",
            "Idempotency-Key",
        )
    options, inputs = await decode_inputs(request, decode_train)
    work = request.pipeline().train(inputs, options.micro_batches or 1, key)
    try:
        return json_reply(await request.unless_client_leaves(work))
    except ConflictError as error:
        message = str(error).replace(f"'{key}'", f"'{_as_written(key or '')}'")
        raise ConflictError(message, error.field) from None


def _as_written(key: str) -> str:
    """A key is stored as its bytes in Latin-1, and a person reads them as UTF-8."""
    return key.encode("latin-1").decode(errors="replace")
