"""The OpenAPI document, made from the routes' `Operation`s, and the building blocks for those."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from hetero import __version__
from hetero.api.access import is_public
from hetero.api.dialects import dialect_of
from hetero.api.errors import status_on
from hetero.api.replies import JSON, Reply
from hetero.api.request import Request
from hetero.api.routing import Operation, Route, Schema
from hetero.data import dump_json

EXAMPLE_NAME = "example"

TEXT = {"type": "string"}
OBJECT = {"type": "object"}
BINARY = {"schema": {"type": "string", "format": "binary"}}

BODY_ERRORS = (400, 413, 429)

# In the order in which their examples work.
TAGS = {
    "pipelines": f"Start here: Create makes the pipeline `{EXAMPLE_NAME}` that the examples use.",
    "compute": "Run and train a pipeline.",
    "weights": "Download a pipeline's weights, and choose that file to upload them again.",
    "standard": "For OpenAI's clients. Serve a model by its name, or a spec that has a `task`.",
    "Open Inference Protocol": "For Triton's and KServe's clients.",
    "monitoring": "Health checks and metrics.",
    "clean up": "Delete a pipeline, after which its name is free again.",
}

_MEANINGS = {
    400: "The body cannot be read or did not arrive in time, or a standard request is wrong.",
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
_PATH_PARAMETERS: dict[str, Schema] = {
    "name": {"description": "The pipeline's name.", "schema": TEXT, "example": EXAMPLE_NAME},
    "model": {"description": "A name or an alias.", "schema": TEXT, "example": "all-MiniLM-L6-v2"},
    "version": {"description": "Every model has one.", "schema": {"enum": ["1"]}, "example": "1"},
}


def reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def list_of(schema: Schema) -> Schema:
    return {"type": "array", "items": schema}


def object_schema(required: dict[str, Schema], **optional: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": required | optional}


def described(schema: Schema, description: str) -> Schema:
    return schema | {"description": description}


def json_content(schema: Schema, **examples: Any) -> Schema:
    shown = {"examples": {name: {"value": examples[name]} for name in examples}} if examples else {}
    return {JSON: {"schema": schema, **shown}}


def document_route(routes: Sequence[Route], schemas: Callable[[], Schema]) -> Route:
    """Serves the document of `routes`. `schemas` gives the named schemas that they refer to."""

    @cache
    def text() -> bytes:
        return dump_json(_document(routes, schemas()))

    async def openapi(request: Request) -> Reply:
        return Reply([text()], JSON)

    return Route("GET", "/openapi.json", openapi)


def _document(routes: Sequence[Route], schemas: Schema) -> Schema:
    paths: dict[str, Schema] = {}
    for tag in TAGS:
        for route in routes:
            if route.operation is not None and route.operation.tag == tag:
                methods = paths.setdefault(route.path, {})
                methods[route.method.lower()] = _describe(route, route.operation)
    error = object_schema({"error": TEXT, "code": TEXT}, field=TEXT)
    token = {"type": "http", "scheme": "bearer", "description": "HETERO_TOKEN, if it is set."}
    summary = "Run, train and serve one PyTorch model across CPU and GPU Ray actors."
    return {
        "openapi": "3.1.0",
        "info": {"title": "hetero", "summary": summary, "version": __version__},
        "tags": [{"name": name, "description": words} for name, words in TAGS.items()],
        "paths": paths,
        "components": {"schemas": {**schemas, "Error": error}, "securitySchemes": {"token": token}},
    }


def _describe(route: Route, operation: Operation) -> Schema:
    name = route.endpoint.__name__.removesuffix("_")  # such as `list_`, which would hide a built-in
    entry: Schema = {
        "tags": [operation.tag],
        "summary": name.replace("_", " ").title(),
        "description": inspect.getdoc(route.endpoint),
        "operationId": re.sub(r"\W", "_", f"{name}{route.path}_{route.method.lower()}"),
        "parameters": list(_parameters(route, operation)),
        "responses": _responses(route, operation),
    }
    if operation.body is not None:
        entry["requestBody"] = {"required": True, "content": operation.body}
    if not is_public(route.path):
        entry["security"] = [{"token": []}]
    return entry


def _parameters(route: Route, operation: Operation) -> Iterator[Schema]:
    for name in route.pattern.groupindex:
        yield {"name": name, "in": "path", "required": True, **_PATH_PARAMETERS[name]}
    for place, schemas in (("header", operation.headers), ("query", operation.query)):
        for name, schema in schemas.items():
            bare = dict(schema)
            yield {
                "name": name,
                "in": place,
                "description": bare.pop("description"),
                "schema": bare,
            }


def _responses(route: Route, operation: Operation) -> Schema:
    errors = {status_on(route.path, 422), *operation.errors}
    if not is_public(route.path):
        errors.update((401, 403))
    if "{name}" in route.path:
        errors.add(404)
    if operation.body is not None:
        errors.update(BODY_ERRORS)
    error = {
        "hetero": reference("Error"),
        "triton": object_schema({"error": TEXT}),
        "openai": object_schema({"error": object_schema({"message": TEXT, "type": TEXT})}),
    }[dialect_of(route.path)]
    responses: dict[int, Schema] = {operation.status: {"description": "Done."}}
    if operation.answer is not None:
        responses[operation.status]["content"] = operation.answer
    for status in errors:
        responses[status] = {"description": _MEANINGS[status], "content": json_content(error)}
    for status, meaning in operation.other_statuses.items():
        responses[status] = {"description": meaning}
    return {str(status): responses[status] for status in sorted(responses)}
