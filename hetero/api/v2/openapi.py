"""What the OpenAPI document says of the routes under /v2."""

from dataclasses import replace

from hetero.api.openapi import (
    BINARY,
    BODY_ERRORS,
    OBJECT,
    TEXT,
    described,
    json_content,
    list_of,
    object_schema,
)
from hetero.api.replies import OCTET_STREAM
from hetero.api.routing import Operation
from hetero.api.v2.binary import HEADER_LENGTH
from hetero.api.v2.datatypes import SPEC_NAME_BY_DATATYPE

_TAG = "Open Inference Protocol"
_COUNT = {"type": "integer", "minimum": 0}
_TENSOR = object_schema(
    {"name": TEXT, "datatype": {"enum": list(SPEC_NAME_BY_DATATYPE)}, "shape": list_of(_COUNT)},
    data=list_of({}),
    parameters=OBJECT,
)
_REQUEST = object_schema(
    {"inputs": list_of(_TENSOR)},
    id=TEXT,
    outputs=list_of(object_schema({"name": TEXT}, parameters=OBJECT)),
    parameters=OBJECT,
)
_ANSWER = object_schema(
    {"model_name": TEXT, "outputs": list_of(_TENSOR)}, model_version=TEXT, id=TEXT
)
_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}]}
_LENGTH = described(_COUNT, "With binary tensors: the length of the JSON before them.")

SERVER = Operation(_TAG, json_content(OBJECT))
HEALTH = replace(SERVER, other_statuses={400: "Not ready."})
MODEL = replace(SERVER, errors=(503,))
MODEL_HEALTH = replace(HEALTH, errors=(503,))
INDEX = Operation(_TAG, json_content(list_of(OBJECT)), errors=BODY_ERRORS)
INFER = Operation(
    _TAG,
    json_content(_ANSWER) | {OCTET_STREAM: BINARY},
    errors=(503, 504),
    body=json_content(_REQUEST, example=_EXAMPLE) | {OCTET_STREAM: BINARY},
    headers={HEADER_LENGTH: _LENGTH},
)
