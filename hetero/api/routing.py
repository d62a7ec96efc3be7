"""Helpers for writing a route: its class, its access to the service, and client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from hetero.data import dump_json
from hetero.errors import InputError, did_you_mean
from hetero.service.service import Service

T = TypeVar("T")

JSON = "application/json"
WATCH_CLIENT_AFTER_SECONDS = 0.05

_QUERY = "hetero.query"
_QUERY_TYPES = {"boolean": (bool, "true or false"), "integer": (int, "a whole number")}


class LeanRoute(APIRoute):
    """Calls `async def endpoint(request) -> Response` directly.

    FastAPI's dependency solving and validation cost more than a small model does. The route is
    still in the OpenAPI document, with what its `openapi_extra` says.
    """

    def get_route_handler(self) -> Callable[..., Any]:
        return self.endpoint


class StrictRoute(LeanRoute):
    """Takes only the query keys that its `openapi_extra` declares. `query_of` has their values."""

    def get_route_handler(self) -> Callable[..., Any]:
        endpoint, parameters = self.endpoint, (self.openapi_extra or {}).get("parameters", ())
        types = {key["name"]: key["schema"]["type"] for key in parameters if key["in"] == "query"}

        async def handle(request: Request) -> Response:
            if request.scope["query_string"]:
                request.scope[_QUERY] = _parse_query(request, types)
            return await endpoint(request)

        return handle


def query_of(request: Request) -> dict[str, Any]:
    """The keys that the client gave, each with a value of its declared type."""
    return request.scope.get(_QUERY, {})


def _parse_query(request: Request, types: dict[str, str]) -> dict[str, Any]:
    query: dict[str, Any] = {}
    for key, text in request.query_params.multi_items():
        if key not in types:
            key = key[:100]
            known = f"; this route takes {', '.join(types) or 'none'}"
            raise InputError(
                f"the query has the unknown key {key!r}{did_you_mean(key, types) or known}", key
            )
        if types[key] == "array":
            query.setdefault(key, []).append(text)
            continue
        kind, wanted = _QUERY_TYPES.get(types[key], (str, "a text"))
        try:
            value: object = msgspec.convert(text, kind, strict=False)
        except msgspec.ValidationError:
            raise InputError(f"the query's '{key}' is {text[:100]!r}; give {wanted}", key) from None
        if query.setdefault(key, value) != value:
            raise InputError(f"the query has several values for '{key}'; give one", key)
    return query


def service_of(request: Request) -> Service:
    return request.app.state.service


def header(request: Request, name: bytes) -> str | None:
    """A header by its name in lower case, without the cost of building `request.headers`."""
    for key, value in request.scope["headers"]:
        if key == name:
            return value.decode("latin-1")
    return None


def json_response(value: Any, status: int = 200) -> Response:
    return Response(dump_json(value), status, media_type=JSON)


async def unless_client_leaves(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it if the client hangs up. The body must have been read.

    Watching takes a task, so only requests that turn out to be slow get one.
    """
    loop = asyncio.get_running_loop()
    handler = asyncio.current_task()
    assert handler is not None
    watcher: asyncio.Task[None] | None = None

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        handler.cancel()

    def watch() -> None:
        nonlocal watcher
        watcher = loop.create_task(cancel_on_disconnect())

    timer = loop.call_later(WATCH_CLIENT_AFTER_SECONDS, watch)
    try:
        return await work
    except asyncio.CancelledError:
        if watcher is not None and watcher.done() and handler.uncancel() == 0:
            raise ClientDisconnect from None
        raise
    finally:
        timer.cancel()
        if watcher is not None:
            watcher.cancel()
