"""The modules of a spec: finding their types, building them, calling them and checking them."""

from hetero.modules.blueprint import Blueprint
from hetero.modules.building import build
from hetero.modules.calling import call_module, pick
from hetero.modules.catalogue import is_foreign, is_pretrained, resolve

__all__ = [
    "Blueprint",
    "build",
    "call_module",
    "is_foreign",
    "is_pretrained",
    "pick",
    "resolve",
]
