"""A short way to the routes that compute."""

from collections.abc import Iterable

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from hetero.api.errors import answer_error
from hetero.api.routing import LeanRoute
from hetero.errors import HeteroError


class Shortcut:
    """ASGI middleware that calls the POST endpoints among `routes` itself. It goes innermost.

    FastAPI's routers and wrappers take longer than all the rest of a small request. The routes
    stay registered there, for the OpenAPI document and for what is not matched here.
    """

    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute]) -> None:
        self._app = app
        self._routes = [
            route for route in routes if isinstance(route, LeanRoute) and route.methods == {"POST"}
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            for route in self._routes:
                if match := route.path_regex.match(scope["path"]):
                    scope["route"], scope["path_params"] = route, match.groupdict()
                    request = Request(scope, receive)
                    try:
                        response = await route.endpoint(request)
                    except (HeteroError, ClientDisconnect) as error:
                        response = await answer_error(request, error)
                    await response(scope, receive, send)
                    return
        await self._app(scope, receive, send)
