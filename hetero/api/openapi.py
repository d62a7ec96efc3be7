"""Building blocks for the OpenAPI document. Each route describes itself with `operation`."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI

from hetero.api.routing import JSON

Schema = dict[str, Any]

EXAMPLE_NAME = "example"

# The statuses with which any route can refuse a request, and those that a body adds.
ACCESS_ERRORS = (401, 403, 422)
BODY_ERRORS = (*ACCESS_ERRORS, 400, 413, 429)

# In the order in which their examples work.
TAGS = {
    "pipelines": f"Start here: Create makes the pipeline `{EXAMPLE_NAME}` that the examples use.",
    "compute": "Run and train a pipeline.",
    "weights": "Download a pipeline's weights, and choose that file to upload them again.",
    "Open Inference Protocol": "For Triton's and KServe's clients.",
    "monitoring": "Health checks and metrics.",
    "clean up": "Delete a pipeline, after which its name is free again.",
}

_MEANINGS = {
    400: "The body cannot be read, or did not arrive in time.",
    401: "The token is missing or wrong.",
    403: "The operator has not allowed this.",
    404: "There is no such pipeline.",
    409: "The name or key is taken, or the cluster has no room.",
    413: "A limit on size or number is exceeded.",
    422: "The query, the spec or an input is wrong.",
    429: "The queue or the server's buffers are full; see Retry-After.",
    503: "The pipeline is recovering or has failed, or Ray's head does not answer.",
    504: "The deadline passed.",
    507: "A write failed, as on a full disk, and nothing was changed.",
}


def install(app: FastAPI, schemas: Callable[[], Schema], is_public: Callable[[str], bool]) -> None:
    """Complete the document when it is first asked for.

    It gets the named `schemas` that routes refer to, and the token on each path that is not public.
    """
    generate = app.openapi

    def generate_with_components() -> Schema:
        if app.openapi_schema is None:
            _add_components(generate(), schemas(), is_public)
        return app.openapi_schema or {}

    app.openapi = generate_with_components  # type: ignore[method-assign]


def _add_components(document: Schema, schemas: Schema, is_public: Callable[[str], bool]) -> None:
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas, Error=_ERROR)
    components["securitySchemes"] = {
        "token": {"type": "http", "scheme": "bearer", "description": "HETERO_TOKEN, if it is set."}
    }
    document["tags"] = [{"name": name, "description": words} for name, words in TAGS.items()]
    paths = document["paths"]
    places = {path: list(TAGS).index(next(iter(paths[path].values()))["tags"][0]) for path in paths}
    document["paths"] = {path: paths[path] for path in sorted(paths, key=places.__getitem__)}
    for path, operations in paths.items():
        if not is_public(path):
            for described in operations.values():
                described["security"] = [{"token": []}]


def reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def list_of(schema: Schema) -> Schema:
    return {"type": "array", "items": schema}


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
    """A route's `openapi_extra`: the content of its answer, and the statuses of its errors."""
    error = json_content(error_schema or reference("Error"))
    responses: Schema = {
        str(code): {"description": _MEANINGS[code], "content": error} for code in errors
    }
    responses[str(status)] = {"description": "Done.", **({"content": answer} if answer else {})}
    described: Schema = {"parameters": list(parameters), "responses": responses}
    if body is not None:
        described["requestBody"] = {"required": True, "content": body}
    return described


TEXT = {"type": "string"}
BINARY = {"schema": {"type": "string", "format": "binary"}}
NAME = parameter("name", "path", "The pipeline's name.", TEXT) | {
    "required": True,
    "example": EXAMPLE_NAME,
}
_ERROR = object_schema({"error": TEXT, "code": TEXT}, field=TEXT)
