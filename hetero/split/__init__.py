"""Splitting a model that already exists: its modules move to workers, and its code stays as is."""

from hetero.split.optimizer import Optimizer
from hetero.split.proxies import close
from hetero.split.splitting import distribute, gather, remote, workers

__all__ = ["Optimizer", "close", "distribute", "gather", "remote", "workers"]
