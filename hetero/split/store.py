"""One worker's weights, as the caller reads and writes them by name."""

import threading
import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hetero.actors.weights import Shelf
from hetero.engine.shelves import RemoteShelf, copy
from hetero.split.calls import Held
from hetero.split.exports import Exports
from hetero.split.references import Reference
from hetero.split.team import Team


class Store:
    def __init__(self, team: Team, address: str) -> None:
        self.team = team
        self.address = address
        self.exports = Exports()
        self._references: weakref.WeakValueDictionary[Any, Reference]
        self._references = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        team.before_changes.append(self.exports.write_back)

    def reference(self, name: str, held: Held) -> Reference:
        """There is one for each tensor, so that the caller's views of it share their memory."""
        made = Reference(self, name, held)
        with self._lock:
            return self._references.setdefault(held[1:], made)

    def references(self) -> list[Reference]:
        with self._lock:
            return list(self._references.values())

    def write(self, weights: Mapping[str, Tensor]) -> None:
        with self.team.changing():
            copy(Shelf(weights), self._shelf)

    def cast(self, name: str, dtype: torch.dtype) -> None:
        self.call("cast", name, dtype)
        self.forget_shapes()

    def call(self, method: str, *arguments: Any) -> Any:
        return self.team.call(self.address, method, *arguments)

    def look(self, method: str, *arguments: Any) -> Any:
        return self.team.look(self.address, method, *arguments)

    def forget_shapes(self) -> None:
        vars(self).pop("_shelf", None)

    @cached_property
    def _shelf(self) -> RemoteShelf:
        return RemoteShelf(self.team.crew, "shelf", [[self.address]])
