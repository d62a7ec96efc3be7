"""One worker's weights, as the caller reads and writes them by name."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hetero.actors.weights import Shelf
from hetero.engine.shelves import RemoteShelf, copy
from hetero.split.team import Team, explaining_absence


class Store:
    def __init__(self, team: Team, address: str) -> None:
        self.team = team
        self.address = address

    def read(self, name: str) -> Tensor:
        with explaining_absence():
            target = Shelf.empty({name: self._shelf.describe()[name]})
            copy(self._shelf, target)
        return target.tensors[name]

    def write(self, weights: Mapping[str, Tensor]) -> None:
        with explaining_absence():
            copy(Shelf(weights), self._shelf)

    def cast(self, name: str, dtype: torch.dtype) -> None:
        self.call("cast", name, dtype)
        self.forget_shapes()

    def call(self, method: str, *arguments: Any) -> Any:
        return self.team.call(self.address, method, *arguments)

    def forget_shapes(self) -> None:
        vars(self).pop("_shelf", None)

    @cached_property
    def _shelf(self) -> RemoteShelf:
        return RemoteShelf(self.team.crew, "shelf", [[self.address]])
