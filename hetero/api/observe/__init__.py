"""Seeing what the server does: metrics, logs, the status page and the API's own pages."""

from fastapi import FastAPI

from hetero.api.observe import metrics, pages
from hetero.api.observe.ledger import Ledger
from hetero.api.observe.logs import configure_logging
from hetero.api.observe.observer import Observer
from hetero.api.observe.traffic import Traffic
from hetero.service.service import Service

__all__ = ["configure_logging", "install"]


def install(app: FastAPI, service: Service) -> None:
    """Call this last, so that the observer is the outermost middleware and sees refusals too."""
    app.state.traffic = Traffic(service)
    app.state.ledger = Ledger(app.state.traffic)
    app.include_router(metrics.router)
    pages.install(app)
    app.add_middleware(Observer, ledger=app.state.ledger)
