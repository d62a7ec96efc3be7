"""Seeing that an object was changed in place, and making the same change to its copy elsewhere."""

import copyreg
import gc
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from itertools import chain, compress, starmap
from operator import is_, is_not
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

_COLLECTIONS = (list, dict, set, deque)
_NOT_DATA = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, Enum, Tensor)


class Contents(NamedTuple):
    """What an object holds directly. A dict's items are its keys, then its values."""

    items: list[Any]
    attributes: dict[str, Any]
    memory: bytes = b""

    @classmethod
    def of(cls, value: Any) -> "Contents":
        if isinstance(value, np.ndarray):
            return cls([], {}, b"" if value.dtype.hasobject else value.tobytes())
        if isinstance(value, dict):
            items = [*dict.keys(value), *dict.values(value)]
        else:
            items = list(value) if isinstance(value, _COLLECTIONS) else []
        slots = {name: getattr(value, name) for name in _slots(value) if hasattr(value, name)}
        return cls(items, {**getattr(value, "__dict__", {}), **slots})

    def is_same(self, other: "Contents") -> bool:
        return (
            are_identical(self.items, other.items)
            and self.attributes.keys() == other.attributes.keys()
            and all(value is other.attributes[name] for name, value in self.attributes.items())
            and self.memory == other.memory
        )

    def put_into(self, target: Any) -> None:
        if isinstance(target, np.ndarray):
            target[...] = np.frombuffer(self.memory, target.dtype).reshape(target.shape)
            return
        if isinstance(target, _COLLECTIONS):
            target.clear()
        if isinstance(target, dict):
            half = len(self.items) // 2
            for key, item in zip(self.items[:half], self.items[half:], strict=True):
                target[key] = item
        elif isinstance(target, set):
            target.update(self.items)
        elif isinstance(target, list | deque):
            target.extend(self.items)
        getattr(target, "__dict__", {}).clear()
        for name, value in self.attributes.items():
            if name in _slots(target):
                object.__setattr__(target, name, value)
            else:
                vars(target)[name] = value


class Fingerprint:
    """Tells in a few microseconds which of many objects may have changed. Arrays escape it.

    The garbage collector lists all that they hold in one call. It leaves out keys that are strings.
    """

    _holders: list[Any]  # the objects, and their `__dict__`s
    _ids: set[int]
    _items: list[Any]
    _owners: list[Any]  # the object that has each item
    _last_outline: list[Any]

    def __init__(self, objects: Sequence[Any]) -> None:
        self._objects = objects
        self._start_afresh()

    def matches(self) -> bool:
        """Whether none has changed."""
        items = gc.get_referents(*self._holders)
        return are_identical(items, self._items) and self._outline() == self._last_outline

    def suspects(self) -> Sequence[Any]:
        items = gc.get_referents(*self._holders)
        if len(items) != len(self._items) or self._outline() != self._last_outline:
            return self._objects
        return list(compress(self._owners, map(is_not, items, self._items)))

    def update(self, changed: Iterable[Any]) -> None:
        """Call it once the changes to these have been dealt with, and no others are made."""
        items = gc.get_referents(*self._holders)
        has_holders = all(
            id(vars(watched)) in self._ids for watched in changed if _has_dict(watched)
        )
        if has_holders and len(items) == len(self._items) and self._outline() == self._last_outline:
            self._items = items
        else:
            self._start_afresh()

    def _start_afresh(self) -> None:
        self._holders, self._items, self._owners = [], [], []
        for watched in self._objects:
            holders = [watched, vars(watched)] if _has_dict(watched) else [watched]
            self._holders += holders
            self._items += (items := gc.get_referents(*holders))
            self._owners += [watched] * len(items)
        self._ids = set(map(id, self._holders))
        self._collections = [holder for holder in self._holders if isinstance(holder, _COLLECTIONS)]
        dicts = (holder for holder in self._holders if isinstance(holder, dict))
        self._named = [table for table in dicts if {*map(type, table)} <= {str}]
        self._slots = [(watched, name) for watched in self._objects for name in _slots(watched)]
        self._last_outline = self._outline()

    def _outline(self) -> list[Any]:
        """What the items alone do not show: where each collection ends, and the names."""
        lengths, names = map(len, self._collections), chain.from_iterable(self._named)
        return [*lengths, *names, *starmap(hasattr, self._slots)]


class Snapshot:
    """The contents of some objects, as they were at one moment."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._before = [(watched, Contents.of(watched)) for watched in objects]

    def changes(self) -> list[tuple[Any, Contents]]:
        """Each object that has changed since, with what it holds now."""
        return [
            (watched, now)
            for watched, before in self._before
            if not before.is_same(now := Contents.of(watched))
        ]


def is_mutable(value: Any) -> bool:
    """Whether `Contents` can tell and repeat a change to this object."""
    if isinstance(value, (*_COLLECTIONS, np.ndarray)):
        return True
    return not isinstance(value, _NOT_DATA) and (hasattr(value, "__dict__") or bool(_slots(value)))


def parts_of(value: Any, stop_at: tuple[type, ...]) -> Iterator[Any]:
    """The mutable objects and tensors in `value`, at any depth, itself included."""
    seen, waiting = set(), [value]
    while waiting:
        part = waiting.pop()
        if id(part) in seen or isinstance(part, stop_at):
            continue
        seen.add(id(part))
        if isinstance(part, tuple):
            waiting += part
        elif isinstance(part, Tensor):
            yield part
        elif is_mutable(part):
            yield part
            contents = Contents.of(part)
            waiting += [*contents.items, *contents.attributes.values()]


def are_identical(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def _has_dict(value: Any) -> bool:
    return hasattr(value, "__dict__")


def _slots(value: Any) -> list[str]:
    kind = type(value)
    return copyreg._slotnames(kind) if hasattr(kind, "__slots__") else []  # type: ignore[attr-defined]
