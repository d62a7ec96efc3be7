"""What the OpenAPI document says of the routes under /v2."""

from functools import partial

from hetero.api.openapi import (
    ACCESS_ERRORS,
    BINARY,
    BODY_ERRORS,
    NAME,
    TEXT,
    Schema,
    json_content,
    list_of,
    object_schema,
    operation,
    parameter,
)
from hetero.api.v2.datatypes import SPEC_NAME_BY_DATATYPE
from hetero.api.v2.metadata import VERSION

_ANY_OBJECT = {"type": "object"}
_TENSOR = object_schema(
    {
        "name": TEXT,
        "datatype": {"enum": list(SPEC_NAME_BY_DATATYPE)},
        "shape": list_of({"type": "integer", "minimum": 0}),
    },
    data=list_of({}),
    parameters=_ANY_OBJECT,
)
_REQUEST = object_schema(
    {"inputs": list_of(_TENSOR)},
    id=TEXT,
    outputs=list_of(object_schema({"name": TEXT}, parameters=_ANY_OBJECT)),
    parameters=_ANY_OBJECT,
)
_ANSWER = object_schema(
    {"model_name": TEXT, "outputs": list_of(_TENSOR)}, model_version=TEXT, id=TEXT
)
_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}]}
_BINARY = {"application/octet-stream": BINARY}
_HEADER_LENGTH = parameter(
    "Inference-Header-Content-Length",
    "header",
    "With binary tensors: the length of the JSON before them.",
    {"type": "integer", "minimum": 0},
)
_VERSION = parameter("version", "path", "Every model has one.", {"enum": [VERSION]}) | {
    "required": True,
    "example": VERSION,
}

_operation = partial(operation, error_schema=object_schema({"error": TEXT}))

HEALTH = _operation(json_content(_ANY_OBJECT), 422)
HEALTH["responses"]["400"] = {"description": "Not ready."}
SERVER = _operation(json_content(_ANY_OBJECT), *ACCESS_ERRORS)
INDEX = _operation(json_content(list_of(_ANY_OBJECT)), *BODY_ERRORS)
MODEL = _operation(json_content(_ANY_OBJECT), *ACCESS_ERRORS, 404, 503, parameters=(NAME,))
MODEL_HEALTH = MODEL | {"responses": MODEL["responses"] | HEALTH["responses"]}
INFER = _operation(
    json_content(_ANSWER) | _BINARY,
    *(*BODY_ERRORS, 404, 503, 504),
    body=json_content(_REQUEST, example=_EXAMPLE) | _BINARY,
    parameters=(NAME, _HEADER_LENGTH),
)


def with_version(described: Schema) -> Schema:
    return described | {"parameters": [*described["parameters"], _VERSION]}
