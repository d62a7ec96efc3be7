"""What the OpenAPI document says of each route.

The examples work in order: create the pipeline `example`, then run it and train it.
"""

from typing import Any

from fastapi import FastAPI

from hetero.api.access import is_public
from hetero.api.messages import JSON, MAX_MICRO_BATCHES
from hetero.service.packing import SAFETENSORS
from hetero.spec import PipelineSpec

Schema = dict[str, Any]

EXAMPLE_SPEC = {
    "name": "example",
    "fallback": "cpu",
    "inputs": {"x": {"dtype": "float32", "shape": [-1, 2]}},
    "modules": [
        {"name": "scaled", "type": "Scale", "args": {"factor": 0.5}, "device": "cpu"},
        {
            "name": "code",
            "type": "Linear",
            "args": {"in_features": 2, "out_features": 3},
            "device": "cuda",
        },
        {"name": "cost", "type": "L1Cost"},
    ],
    "outputs": ["code", "cost"],
    "loss": {"cost": 1.0},
    "optimizer": {"type": "SGD", "args": {"lr": 0.01}},
}
_EXAMPLE_INPUTS = {"x": [[1.0, 2.0], [3.0, 4.0]]}

_MEANINGS = {
    400: "The body cannot be read, or did not arrive in time.",
    401: "The token is missing or wrong.",
    403: "The operator has not allowed this.",
    404: "There is no such pipeline.",
    409: "The name or key is taken, or the cluster has no room.",
    413: "A limit on size or number is exceeded.",
    422: "The spec or an input is wrong.",
    429: "The queue or the server's buffers are full; see Retry-After.",
    503: "The pipeline is recovering or has failed.",
    504: "The deadline passed.",
    507: "A write failed, as on a full disk, and nothing was changed.",
}


def install(app: FastAPI) -> None:
    """Add the shared schemas and the token to the document, when it is first asked for."""
    generate = app.openapi

    def generate_with_components() -> Schema:
        if app.openapi_schema is None:
            _add_components(generate())
        return app.openapi_schema or {}

    app.openapi = generate_with_components  # type: ignore[method-assign]


def _add_components(document: Schema) -> None:
    spec = PipelineSpec.model_json_schema(ref_template="#/components/schemas/{model}")
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(spec.pop("$defs", {}), Spec=spec, **_SCHEMAS)
    components["securitySchemes"] = {
        "token": {"type": "http", "scheme": "bearer", "description": "HETERO_TOKEN, if it is set."}
    }
    for path, operations in document["paths"].items():
        if not is_public(path):
            for described in operations.values():
                described["security"] = [{"token": []}]


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def object_schema(required: dict[str, Schema], **optional: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": required | optional}


def parameter(name: str, place: str, description: str, schema: Schema) -> Schema:
    return {"name": name, "in": place, "description": description, "schema": schema}


def json_content(schema: Schema, **examples: Any) -> Schema:
    shown = {"examples": {name: {"value": examples[name]} for name in examples}} if examples else {}
    return {JSON: {"schema": schema, **shown}}


def operation(
    answer: Schema | None,
    *errors: int,
    status: int = 200,
    body: Schema | None = None,
    parameters: tuple[Schema, ...] = (),
    error_schema: Schema | None = None,
) -> Schema:
    error = json_content(error_schema or _reference("Error"))
    responses: Schema = {
        str(code): {"description": _MEANINGS[code], "content": error} for code in errors
    }
    responses[str(status)] = {"description": "Done.", **({"content": answer} if answer else {})}
    described: Schema = {"parameters": list(parameters), "responses": responses}
    if body is not None:
        described["requestBody"] = {"required": True, "content": body}
    return described


TEXT = {"type": "string"}
_NAMES = {"type": "array", "items": TEXT, "minItems": 1}
_NUMBER = {"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}
_MICRO_BATCHES = {"type": "integer", "minimum": 1, "maximum": MAX_MICRO_BATCHES, "default": 1}
_TENSORS = {
    "type": "object",
    "description": 'Nested lists by name. "NaN", "Infinity" and "-Infinity" count as numbers.',
}
_SCHEMAS = {
    "Error": object_schema({"error": TEXT, "code": TEXT}, field=TEXT),
    "Description": object_schema(
        {
            "name": TEXT,
            "state": {"enum": ["ready", "recovering", "failed"]},
            "failure": {"type": ["string", "null"]},
            "step": {"type": ["integer", "null"]},
            "spec": {"type": "object"},
            "plan": {"type": ["object", "null"]},
            "workers": {"type": "array", "items": {"type": "object"}},
        }
    ),
}

NAME = parameter("name", "path", "The pipeline's name.", TEXT) | {
    "required": True,
    "example": EXAMPLE_SPEC["name"],
}
_BINARY = {SAFETENSORS: {"schema": {"type": "string", "format": "binary"}}}
_ANY_BINARY = _BINARY | {"application/octet-stream": _BINARY[SAFETENSORS]}
_SPEC = json_content(_reference("Spec"), example=EXAMPLE_SPEC) | {
    "application/yaml": {"schema": _reference("Spec")}
}
_DESCRIPTION = json_content(_reference("Description"))
_STATUS = json_content(object_schema({"status": TEXT}))
_ACCESS = (401, 403)
_BODY = (*_ACCESS, 400, 413, 422, 429)
_WITH_SAFETENSORS = "In place of the JSON key, as for a safetensors body: "

ALIVE = operation(_STATUS)
READY = operation(_STATUS, 503)
PLAN = operation(json_content({"type": "object"}), *_BODY, 409, 503, body=_SPEC)
CREATE = operation(_DESCRIPTION, *_BODY, 409, 503, 504, 507, status=201, body=_SPEC)
LIST = operation(json_content({"type": "array", "items": _reference("Description")}), *_ACCESS)
DESCRIBE = operation(_DESCRIPTION, *_ACCESS, 404, parameters=(NAME,))
REPLACE = operation(_DESCRIPTION, *_BODY, 404, 409, 503, 504, 507, body=_SPEC, parameters=(NAME,))
DELETE = operation(None, *_ACCESS, 404, 409, 507, status=204, parameters=(NAME,))
GET_WEIGHTS = operation(_BINARY, *_ACCESS, 404, 429, 503, 504, 507, parameters=(NAME,))
PUT_WEIGHTS = operation(
    None, *_BODY, 404, 503, 504, 507, status=204, body=_ANY_BINARY, parameters=(NAME,)
)
RUN = operation(
    json_content(object_schema({"outputs": _TENSORS}, gradients=_TENSORS)) | _BINARY,
    *(*_BODY, 404, 503, 504),
    body=json_content(
        object_schema(
            {"inputs": _TENSORS},
            outputs=_NAMES,
            gradients=object_schema({"of": TEXT, "wrt": _NAMES}),
        ),
        outputs={"inputs": _EXAMPLE_INPUTS},
        gradients={"inputs": _EXAMPLE_INPUTS, "gradients": {"of": "cost", "wrt": ["x"]}},
    )
    | _BINARY,
    parameters=(
        NAME,
        parameter("outputs", "query", _WITH_SAFETENSORS + "the outputs wanted.", _NAMES),
        parameter("of", "query", _WITH_SAFETENSORS + "the output to differentiate.", TEXT),
        parameter("wrt", "query", _WITH_SAFETENSORS + "whose gradients to give.", _NAMES),
    ),
)
TRAIN = operation(
    json_content(
        object_schema({"loss": _NUMBER, "step": {"type": "integer"}}, terms={"type": "object"})
    ),
    *(*_BODY, 404, 409, 503, 504, 507),
    body=json_content(
        object_schema({"inputs": _TENSORS}, micro_batches=_MICRO_BATCHES),
        example={"inputs": _EXAMPLE_INPUTS, "micro_batches": 2},
    )
    | _BINARY,
    parameters=(
        NAME,
        parameter("Idempotency-Key", "header", "A step is applied once per key.", TEXT),
        parameter(
            "micro_batches", "query", _WITH_SAFETENSORS + "the parts of the batch.", _MICRO_BATCHES
        ),
    ),
)
