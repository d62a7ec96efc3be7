"""Splitting a model that already exists: its modules move to workers, and its code stays as is."""

from importlib import import_module
from typing import Any

from hetero.split.proxies import close
from hetero.split.splitting import distribute, gather, remote, workers

__all__ = ["Optimizer", "close", "distribute", "gather", "remote", "workers"]


def __getattr__(name: str) -> Any:
    if name == "Optimizer":  # released under this name too; `optim` builds on this package
        return import_module("hetero.optim.optimizer").Optimizer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
