"""The Open Inference Protocol under /v2, with Triton's extensions. A pipeline is a model."""

from fastapi import FastAPI

from hetero.api.inference.routes import router

__all__ = ["install", "router"]


def install(app: FastAPI) -> None:
    app.include_router(router)
