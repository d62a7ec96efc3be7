"""How a call names what a worker is to run: by the function itself, so that mypy checks it.

A method runs on the worker's part of that class, as `Weights.gradients` does on its weights. Any
other function gets the worker as its first argument. Either must be importable in the actor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
P = ParamSpec("P")
Result = TypeVar("Result", covariant=True)

# Building modules or an optimizer may take longer than any run is allowed to.
GRACE_SECONDS = 120.0

_without_grace: set[Callable[..., Any]] = set()


class Pending(Protocol[Result]):
    def wait(self) -> Result: ...


class Caller(ABC):
    """Whoever calls workers: the driver, or a worker whose model has parts on others."""

    ids: Iterator[int]  # for what the workers hold on its behalf
    at_each_tick: list[Callable[[], None]]  # housekeeping, which must not block

    @abstractmethod
    def call(
        self,
        address: str,
        function: Callable[Concatenate[Any, P], Result],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Pending[Result]:
        """Start a function on a worker. Calls to one worker keep their order."""

    @abstractmethod
    def release_later(self, handle: int, address: str) -> None:
        """Free what a worker holds. It takes no lock, so a finalizer may call it."""

    def call_each(
        self,
        addresses: Iterable[str],
        function: Callable[Concatenate[Any, P], Result],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[Result]:
        """The same call on several workers at once, and their results."""
        answers = [self.call(address, function, *args, **kwargs) for address in addresses]
        return [answer.wait() for answer in answers]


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
