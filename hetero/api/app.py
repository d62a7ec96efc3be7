"""The ASGI application."""

from fastapi import FastAPI

from hetero import __version__
from hetero.api import errors, inference, observe
from hetero.service.service import Service


def create_app(service: Service) -> FastAPI:
    """The caller starts and closes the service. Middleware added later runs further out."""
    app = FastAPI(
        title="hetero",
        version=__version__,
        summary="Run, train and serve one PyTorch model across CPU and GPU Ray actors.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    errors.install(app)
    inference.install(app, service)
    observe.install(app, service)
    return app
