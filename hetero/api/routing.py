"""Helpers for writing a route: its class, its access to the service, and client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from hetero.data import dump_json
from hetero.service.service import Service

T = TypeVar("T")

JSON = "application/json"
WATCH_CLIENT_AFTER_SECONDS = 0.05


class LeanRoute(APIRoute):
    """Calls `async def endpoint(request) -> Response` directly.

    FastAPI's dependency solving and validation cost more than a small model does. The route is
    still in the OpenAPI document, with what its `openapi_extra` says.
    """

    def get_route_handler(self) -> Callable[..., Any]:
        return self.endpoint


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
