"""Seeing that an object was changed in place, and making the same change to its copy elsewhere."""

import copyreg
from collections import deque
from collections.abc import Iterator, Sequence
from enum import Enum
from itertools import chain
from operator import is_
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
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
    """Tells quickly whether any of some collections and plain objects has changed, but not how."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._owners = [each for each in objects if hasattr(each, "__dict__")]
        self._attributes = list(map(vars, self._owners))
        views = [*self._attributes, *[each for each in objects if isinstance(each, _COLLECTIONS)]]
        self._views = [*views, *[dict.values(each) for each in views if isinstance(each, dict)]]
        self._lengths = list(map(len, self._views))
        self.items = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        return (
            all(map(is_, chain.from_iterable(self._views), self.items))
            and list(map(len, self._views)) == self._lengths
            and all(map(is_, map(vars, self._owners), self._attributes))
        )

    @staticmethod
    def covers(value: Any) -> bool:
        return not (isinstance(value, np.ndarray) or _slots(value))


class Snapshot:
    """The contents of some objects, as they were at one moment."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._before = [(each, Contents.of(each)) for each in objects]

    def changes(self) -> list[tuple[Any, Contents]]:
        """Each object that has changed since, with what it holds now."""
        return [
            (each, now)
            for each, before in self._before
            if not before.is_same(now := Contents.of(each))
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


def version_of(tensor: Tensor) -> int:
    """Rises with each change in place. Tensors made in inference mode do not count them."""
    with torch._C.DisableTorchFunctionSubclass():
        return 0 if tensor.is_inference() else tensor._version


def _slots(value: Any) -> list[str]:
    kind = type(value)
    return copyreg._slotnames(kind) if hasattr(kind, "__slots__") else []  # type: ignore[attr-defined]
