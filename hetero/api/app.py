"""The ASGI application."""

from fastapi import FastAPI

from hetero import __version__
from hetero.api import compute, errors, health, inference, observe, openapi, pipelines, weights
from hetero.api.access import AccessControl
from hetero.api.budgets import Budgets, Reservations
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
    errors.install(app)
    openapi.install(app)
    for routes in (compute, pipelines, weights, health, inference):
        app.include_router(routes.router)
    # Middleware added later runs further out, and so the observer also sees what is refused.
    app.add_middleware(Reservations)
    app.add_middleware(AccessControl, settings=service.settings)
    observe.install(app, service)
    return app
