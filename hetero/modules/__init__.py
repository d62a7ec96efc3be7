"""The modules of a spec: finding their types, building them, calling them and checking them."""

from hetero.modules.blueprint import Blueprint
from hetero.modules.building import build
from hetero.modules.calling import Invocation, pick
from hetero.modules.catalogue import is_foreign, is_pretrained, resolve

__all__ = [
    "Blueprint",
    "Invocation",
    "build",
    "is_foreign",
    "is_pretrained",
    "pick",
    "resolve",
]
