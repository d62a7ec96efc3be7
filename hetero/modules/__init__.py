"""The modules of a spec: finding their types, building them, calling them and checking them."""

from hetero.modules.analysis.blueprint import Blueprint
from hetero.modules.calling import Invocation, pick
from hetero.modules.construction.building import build
from hetero.modules.construction.catalogue import is_foreign, is_pretrained, resolve

__all__ = [
    "Blueprint",
    "Invocation",
    "build",
    "is_foreign",
    "is_pretrained",
    "pick",
    "resolve",
]
