"""A route: a function from a request to a response, and a description of what it takes."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import compile_path

from hetero.api.request import Request
from hetero.errors import InputError, did_you_mean

Schema = dict[str, Any]
Endpoint = Callable[[Request], Awaitable[Response]]

_QUERY_TYPES = {"boolean": (bool, "true or false"), "integer": (int, "a whole number")}


@dataclass(frozen=True)
class Operation:
    """What the OpenAPI document says of a route. The route refuses any key that `query` lacks.

    `answer` and `body` have a schema for each media type, and `query` and `headers` one for each
    name. `errors` needs only the statuses that do not follow from the path or from having a body.
    """

    tag: str | None  # with None, the document leaves the route out
    answer: Schema | None
    errors: tuple[int, ...] = ()
    status: int = 200
    body: Schema | None = None
    query: Mapping[str, Schema] = field(default_factory=dict)
    headers: Mapping[str, Schema] = field(default_factory=dict)
    other_statuses: Mapping[int, str] = field(default_factory=dict)  # with their meanings


class Route:
    """A route with no `operation` is a page, which takes whatever query a link adds."""

    def __init__(
        self, method: str, path: str, endpoint: Endpoint, operation: Operation | None = None
    ) -> None:
        self.method = method
        self.pattern, self.path, _ = compile_path(path)
        self.endpoint = endpoint
        self.operation = operation


class Routes(list[Route]):
    """The routes of one file."""

    def add(
        self, method: str, path: str, operation: Operation | None = None
    ) -> Callable[[Endpoint], Endpoint]:
        """A decorator. The function's name and docstring go into the OpenAPI document."""

        def register(endpoint: Endpoint) -> Endpoint:
            self.append(Route(method, path, endpoint, operation))
            return endpoint

        return register


def find_endpoint(routes: Iterable[Route], request: Request) -> Endpoint:
    """That of the first route that fits. The request gets what its path and its query say."""
    allowed = []
    for route in routes:
        if match := route.pattern.match(request.path):
            request.route, request.path_params = route.path, match.groupdict()
            if route.method == request.method:
                if route.operation is not None and (query := request.scope["query_string"]):
                    request.query = _parse_query(query, route.operation.query)
                return route.endpoint
            allowed.append(route.method)
    if allowed:
        raise HTTPException(405, headers={"Allow": ", ".join(dict.fromkeys(allowed))})
    raise HTTPException(404)


def _parse_query(query_string: bytes, schemas: Mapping[str, Schema]) -> dict[str, Any]:
    query: dict[str, Any] = {}
    for key, text in QueryParams(query_string).multi_items():
        if key not in schemas:
            key = key[:100]
            known = f"; this route takes {', '.join(schemas) or 'none'}"
            raise InputError(
                f"the query has the unknown key {key!r}{did_you_mean(key, schemas) or known}", key
            )
        if schemas[key]["type"] == "array":
            query.setdefault(key, []).append(text)
            continue
        kind, wanted = _QUERY_TYPES.get(schemas[key]["type"], (str, "a text"))
        try:
            value: object = msgspec.convert(text, kind, strict=False)
        except msgspec.ValidationError:
            raise InputError(f"the query's '{key}' is {text[:100]!r}; give {wanted}", key) from None
        if query.setdefault(key, value) != value:
            raise InputError(f"the query has several values for '{key}'; give one", key)
    return query
