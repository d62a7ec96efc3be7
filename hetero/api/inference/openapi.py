"""What the OpenAPI document says of the routes under /v2."""

from functools import partial

from hetero.api.inference.datatypes import SPEC_NAME_BY_DATATYPE
from hetero.api.inference.metadata import VERSION
from hetero.api.openapi import NAME, TEXT, Schema, json_content, object_schema, operation, parameter


def _list_of(schema: Schema) -> Schema:
    return {"type": "array", "items": schema}


_ANY_OBJECT = {"type": "object"}
_TENSOR = object_schema(
    {
        "name": TEXT,
        "datatype": {"enum": list(SPEC_NAME_BY_DATATYPE)},
        "shape": _list_of({"type": "integer", "minimum": 0}),
    },
    data=_list_of({}),
    parameters=_ANY_OBJECT,
)
_REQUEST = object_schema(
    {"inputs": _list_of(_TENSOR)},
    id=TEXT,
    outputs=_list_of(object_schema({"name": TEXT}, parameters=_ANY_OBJECT)),
    parameters=_ANY_OBJECT,
)
_ANSWER = object_schema(
    {"model_name": TEXT, "outputs": _list_of(_TENSOR)}, model_version=TEXT, id=TEXT
)
_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}]}
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_HEADER_LENGTH = parameter(
    "Inference-Header-Content-Length",
    "header",
    "With binary tensors: the length of the JSON before them.",
    {"type": "integer", "minimum": 0},
)
_VERSION = parameter("version", "path", "Every model has one.", {"enum": [VERSION]}) | {
    "required": True
}
_BAD_BODY = (400, 413, 422, 429)

_operation = partial(operation, error_schema=object_schema({"error": TEXT}))

HEALTH = _operation(json_content(_ANY_OBJECT))
HEALTH["responses"]["400"] = {"description": "Not ready."}
SERVER = _operation(json_content(_ANY_OBJECT), 401, 403)
INDEX = _operation(json_content(_list_of(_ANY_OBJECT)), 401, 403, *_BAD_BODY)
MODEL = _operation(json_content(_ANY_OBJECT), 401, 403, 404, 503, parameters=(NAME,))
MODEL_HEALTH = MODEL | {"responses": MODEL["responses"] | HEALTH["responses"]}
INFER = _operation(
    json_content(_ANSWER) | _BINARY,
    *(401, 403, 404, *_BAD_BODY, 503, 504),
    body=json_content(_REQUEST, example=_EXAMPLE) | _BINARY,
    parameters=(NAME, _HEADER_LENGTH),
)


def with_version(described: Schema) -> Schema:
    return described | {"parameters": [*described["parameters"], _VERSION]}
