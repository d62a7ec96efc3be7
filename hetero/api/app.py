"""The ASGI application: its routes, and what happens around each of them."""

from starlette.types import Receive, Scope, Send

from hetero.api import openapi, standard
from hetero.api.access import AccessPolicy
from hetero.api.budgets import Budgets
from hetero.api.errors import reply_to_error
from hetero.api.monitoring import health, metrics, pages
from hetero.api.monitoring.logs import current_request_id
from hetero.api.monitoring.recorder import Recorder
from hetero.api.monitoring.request_stats import RequestStats
from hetero.api.replies import Reply
from hetero.api.request import ID_HEADER, Request
from hetero.api.routing import Route, find_endpoint
from hetero.api.v1 import compute, pipelines, weights
from hetero.api.v1.openapi import schemas
from hetero.api.v2 import routes as v2
from hetero.service.service import Service


class App:
    """A framework's layers would cost more than a small model does, so this is all there is."""

    def __init__(self, service: Service, routes: list[Route]) -> None:
        self.request_stats = RequestStats(service)
        self._service = service
        self._routes = routes
        self._budgets = Budgets(service.settings)
        self._access = AccessPolicy(service.settings)
        self._recorder = Recorder(self.request_stats)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self
        request, status = Request(scope, receive, self._service, self._budgets), 500
        # Left set, so that a traceback that uvicorn logs for this task carries it too.
        current_request_id.set(request.id)
        try:
            try:
                self._access.check(request.path, request.headers)
                response = await find_endpoint(self._routes, request)(request)
            except Exception as error:
                response = reply_to_error(error, request)
            if isinstance(response, Reply):  # while the client reads, only these bytes are held
                request.release_all()
                request.reserve_answer(response.size, room=0)
            status = response.status_code
            response.raw_headers.append((ID_HEADER, request.id.encode()))
            await response(scope, receive, send)
            status = response.status_code  # a stream may have ended with an error
        finally:
            request.release_all()
            self._recorder.add(request, status)


def create_app(service: Service) -> App:
    """The caller starts and closes the service."""
    # Routes are tried in order, so the busiest come first.
    modules = compute, v2, standard, pipelines, weights, health, metrics, pages
    routes = [route for module in modules for route in module.routes]
    return App(service, [*routes, openapi.document_route(routes, schemas)])
