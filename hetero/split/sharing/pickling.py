"""Values that cross with their identity: what both sides already have goes as a number.

The wire's own payloads make a new copy of all they carry. Here a cache that a worker was given and
returns must come back as the caller's own object, and a module's weight as that very weight.
"""

import io
import pickle
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from hetero.adapters import ragged
from hetero.split.sharing.changes import is_mutable
from hetero.transport.values import ValuePickler

_ATOMS = frozenset(
    {type(None), bool, int, float, str, bytes, tuple, type, torch.dtype, torch.device}
)


class Pickled(NamedTuple):
    """`mutables` are the lists, dicts and other objects in it, in one order on both sides."""

    data: bytes
    tensors: list[Tensor]
    mutables: list[Any]


class SharedObjects:
    """Objects that exist on both sides, listed in the same order."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._objects = objects
        self._numbers = {id(shared): number for number, shared in enumerate(objects)}

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._numbers

    def ship(self, value: Any, also: Sequence[Any] = ()) -> Pickled:
        """`also` are further shared objects, for this value alone."""
        further = dict(zip(map(id, also), count(len(self._objects)), strict=False))
        file = io.BytesIO()
        pickler = _Pickler(file, self._numbers, further)
        pickler.dump(value)
        mutables = list(pickler.mutables.values())
        pickler.dump(mutables)  # the pickler remembers them, so these are mere references
        return Pickled(file.getvalue(), pickler.tensors, mutables)

    def receive(
        self, data: bytes, tensors: Sequence[Tensor], also: Sequence[Any] = ()
    ) -> tuple[Any, list[Any]]:
        """The value, and its mutables."""
        unpickler = _Unpickler(io.BytesIO(data), self._objects, also, tensors)
        return unpickler.load(), unpickler.load()


class _Pickler(ValuePickler):
    """A shared object is written as its number, and a tensor as the complement of its place."""

    def __init__(self, file: io.BytesIO, shared: dict[int, int], further: dict[int, int]) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self.mutables: dict[int, Any] = {}
        self._shared = shared
        self._further = further

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _ATOMS:
            return None
        number = self._shared.get(id(value), self._further.get(id(value)))
        if number is None and isinstance(value, Tensor) and value.layout is not torch.jagged:
            number = self._further[id(value)] = ~len(self.tensors)
            self.tensors.append(value)
        elif number is None and is_mutable(value):
            self.mutables[id(value)] = value
        return number

    def reducer_override(self, value: Any) -> Any:
        if ragged.is_jagged(value):
            return ragged.jagged, ragged.parts_of(value)
        # torch refuses these only because plain pickle cannot find their generated classes.
        if isinstance(value, nn.Module) and is_parametrized(value):
            state = dict(vars(value))
            state.pop("_flat_weight_refs", None)  # an RNN's `__setstate__` makes them anew
            return object.__new__, (type(value),), state
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self,
        file: io.BytesIO,
        shared: Sequence[Any],
        also: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> None:
        super().__init__(file)
        self._shared = shared
        self._also = also
        self._tensors = tensors

    def persistent_load(self, number: int) -> Any:
        if number < 0:
            return self._tensors[~number]
        further = number - len(self._shared)
        return self._shared[number] if further < 0 else self._also[further]
