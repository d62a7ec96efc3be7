"""One worker's weights, as the caller reads and writes them by name."""

import threading
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from hetero.runtime.remote_state import RemoteStateDict
from hetero.split.results.held import Held
from hetero.split.weights.exports import Exports
from hetero.split.weights.hosted import HostedWeights
from hetero.split.weights.references import Reference
from hetero.split.workers.parts import PartWorkers
from hetero.storage.state_dicts import ChunkedStateDict, copy

P = ParamSpec("P")
Result = TypeVar("Result")


class RemoteWeights:
    def __init__(self, workers: PartWorkers, address: str) -> None:
        self.workers = workers
        self.address = address
        self.exports = Exports()
        self._references: weakref.WeakValueDictionary[Any, Reference]
        self._references = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        workers.before_changes.append(self.exports.write_back)

    def hold(self, name: str, of_gradient: bool) -> Reference | None:
        """A reference to a weight, or to its gradient if it has one. Nothing is outdated."""
        with self.workers.explaining_absence():
            held = self.workers.caller.call(
                self.address, HostedWeights.hold, name, of_gradient
            ).wait()
        return None if held is None else self.reference(name, held)

    def reference(self, name: str, held: Held) -> Reference:
        """There is one for each tensor, so that the caller's views of it share their memory."""
        made = Reference(self.workers, self.address, self.exports, name, held)
        with self._lock:
            return self._references.setdefault(held[1:], made)

    def references(self) -> list[Reference]:
        with self._lock:
            return list(self._references.values())

    def write(self, weights: Mapping[str, Tensor]) -> None:
        for name in weights:
            self.workers.before_write(self.address, name)
        with self.workers.changing():
            copy(ChunkedStateDict(weights), self.state)

    def cast(self, name: str, dtype: torch.dtype) -> None:
        self.call(HostedWeights.cast, name, dtype)
        self.forget_shapes()

    def call(
        self,
        method: Callable[Concatenate[Any, P], Result],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Result:
        """A method that may use or change the worker's tensors."""
        with self.workers.explaining_absence():
            return self.workers.send(self.address, method, *args, **kwargs).wait()

    def forget_shapes(self) -> None:
        vars(self).pop("state", None)

    @cached_property
    def state(self) -> RemoteStateDict:
        return RemoteStateDict(self.workers.caller, HostedWeights.state_dict, [[self.address]])
