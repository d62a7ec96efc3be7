"""The ASGI application: its routes, and the middleware around them."""

from fastapi import FastAPI

from hetero import __version__
from hetero.api import errors, openapi
from hetero.api.middleware.access import AccessMiddleware, is_public
from hetero.api.middleware.budgets import BudgetMiddleware, Budgets
from hetero.api.middleware.recording import RecordingMiddleware
from hetero.api.monitoring import health, metrics, pages
from hetero.api.monitoring.recorder import RequestRecorder
from hetero.api.monitoring.request_stats import RequestStats
from hetero.api.v1 import compute, pipelines, weights
from hetero.api.v1.openapi import schemas
from hetero.api.v2 import routes as v2_routes
from hetero.service.service import Service


def create_app(service: Service) -> FastAPI:
    """The caller starts and closes the service."""
    app = FastAPI(
        title="hetero",
        version=__version__,
        summary="Run, train and serve one PyTorch model across CPU and GPU Ray actors.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # we have our own
    )
    app.state.service = service
    app.state.budgets = Budgets(service.settings)
    app.state.request_stats = RequestStats(service)
    app.state.recorder = RequestRecorder(app.state.request_stats)

    for routes in (compute, pipelines, weights, health, v2_routes, metrics, pages):
        app.include_router(routes.router)
    app.include_router(pipelines.clean_up_router)
    pages.mount_static_files(app)
    errors.install(app)
    openapi.install(app, schemas, is_public)

    # The one added last runs first, so refused requests are recorded too.
    app.add_middleware(BudgetMiddleware)
    app.add_middleware(AccessMiddleware, settings=service.settings)
    app.add_middleware(RecordingMiddleware, recorder=app.state.recorder)
    return app
