"""Arguments that a worker keeps from one call to the next, so that they need not be pickled again.

A generation cache is passed to every block, and each changes one small part of it. Its tensors stay
on the worker anyway, but sending its hundred objects would take longer than the block does. So both
sides list those objects in the same order, and a call then names them by number. This is only a
saving: whenever the caller has changed or read a part, the argument crosses anew.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hetero.split.sharing.changes import Contents, Fingerprint, are_identical

_CONSTANTS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})


class _Part:
    """One list, dict or plain object, and what it holds directly or in tuples."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.contents = Contents.of(value)
        self.tensors: list[Tensor] = []
        self.children: list[Any] = []
        self._sort([*self.contents.items, *self.contents.attributes.values()])

    def _sort(self, items: Iterable[Any]) -> None:
        for item in items:
            if type(item) in _CONSTANTS:
                continue
            if isinstance(item, Tensor):
                self.tensors.append(item)
            elif isinstance(item, tuple) and not hasattr(item, "__dict__"):
                self._sort(item)
            elif not isinstance(item, type | Enum):
                self.children.append(item)


Stay = Callable[[Sequence[Tensor]], bool]
"""Whether all these tensors stay on workers. A mirror can hold no other kind."""


class Mirror:
    def __init__(self, roots: list[Any], parts: dict[int, _Part]) -> None:
        self.roots = roots
        self.objects = [part.value for part in parts.values()]
        self._parts = parts
        self._fingerprint = Fingerprint(self.objects)
        self._list_tensors()

    @classmethod
    def around(cls, arguments: Iterable[Any], stay: Stay) -> "Mirror | None":
        """Of those arguments that hold tensors, and are plain enough to be alike on both sides."""
        roots: list[Any] = []
        parts: dict[int, _Part] = {}
        for argument in arguments:
            found = _parts_of(argument, stay)
            if any(part.tensors for part in found.values()):
                roots.append(argument)
                parts |= found
        return cls(roots, parts) if roots else None

    def is_for(self, arguments: Iterable[Any]) -> bool:
        return set(map(id, self.roots)) <= set(map(id, arguments))

    def changed(self) -> list[Any]:
        parts = {self._parts[id(each)]: None for each in self._fingerprint.suspects()}
        return [each.value for each in parts if not each.contents.is_same(Contents.of(each.value))]

    def follow(self, changed: Sequence[Any], stay: Stay) -> bool:
        """Take in the changes to these objects. False if it must be made anew."""
        for value in changed:
            if (old := self._parts.get(id(value))) is not None:
                new = self._parts[id(value)] = _Part(value)
                if not (are_identical(old.children, new.children) and stay(new.tensors)):
                    return False
        self._fingerprint.update([each for each in changed if id(each) in self._parts])
        self._list_tensors()
        return True

    def _list_tensors(self) -> None:
        self.tensors = list(chain.from_iterable([part.tensors for part in self._parts.values()]))


def _parts_of(argument: Any, stay: Stay) -> dict[int, _Part]:
    """Nothing, if any part cannot be mirrored."""
    parts, waiting = {}, [argument]
    while waiting:
        value = waiting.pop()
        if id(value) in parts:
            continue
        if not _is_plain(value.__class__):
            return {}
        part = parts[id(value)] = _Part(value)
        if not stay(part.tensors):
            return {}
        waiting += part.children
    return parts


@lru_cache(maxsize=256)
def _is_plain(kind: Any) -> bool:
    """Whether all of its state is in its items or its `__dict__`, and is pickled as it is."""
    if kind in (list, dict):
        return True
    methods = "__new__", "__reduce__", "__reduce_ex__", "__getstate__"
    return (
        all(getattr(kind, name) is getattr(object, name) for name in methods)
        and not (hasattr(kind, "__setstate__") or getattr(kind, "__slots__", None))
        and kind.__dictoffset__ != 0
    )
