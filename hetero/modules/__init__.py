"""The modules of a spec: finding their types, building them, calling them and checking them."""

from hetero.modules.blueprint import Blueprint
from hetero.modules.building import build
from hetero.modules.calling import call_module, pick
from hetero.modules.catalogue import is_foreign, resolve
from hetero.modules.optimizers import resolve_optimizer

__all__ = [
    "Blueprint",
    "build",
    "call_module",
    "is_foreign",
    "pick",
    "resolve",
    "resolve_optimizer",
]
