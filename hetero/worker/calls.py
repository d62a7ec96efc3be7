"""How a call names what a worker is to run: by the function itself, so that mypy checks it.

A method runs on the worker's part of that class, as `Weights.gradients` does on its weights. Any
other function gets the worker as its first argument. Either must be importable in the actor.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# Building modules or an optimizer may take longer than any run is allowed to.
GRACE_SECONDS = 120.0

_without_grace: set[Callable[..., Any]] = set()


class Target(NamedTuple):
    owner: type | None
    function: Callable[..., Any]
    grace_seconds: float  # beyond the timeout, before the worker counts as hung


def runs_modules(function: Function) -> Function:
    """Marks a function that is held to the timeout, as a run is."""
    _without_grace.add(function)
    return function


def name_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}:{function.__qualname__}"


@cache
def find(name: str) -> Target:
    module, _, path = name.partition(":")
    class_name, _, own_name = path.rpartition(".")
    home = import_module(module)
    owner = getattr(home, class_name) if class_name else None
    function = getattr(owner or home, own_name)
    return Target(owner, function, 0.0 if function in _without_grace else GRACE_SECONDS)
