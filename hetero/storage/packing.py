"""A module's Python values as MessagePack. Unlike a pickle, reading it runs no code."""

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from functools import reduce
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor, nn

from hetero.adapters.types import dtype_name
from hetero.storage.tensor_file import bytes_of

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

_SCALARS = (type(None), bool, float, str, bytes)
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, defaultdict, dict)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_BYTES_AN_ITEM = 256  # of an array, which packs that much faster than a Python object


class Packed(NamedTuple):
    data: bytes
    left_out: list[str]  # the classes of parts that it only holds a place for, such as open files
    has_arrays: bool


class TooMany(Exception):
    """The value has more items than were allowed."""


def pack(value: Any, packages: Collection[str], most_items: float = float("inf")) -> Packed:
    """Plain data, tensors, arrays, generators, and objects whose classes lie in these packages."""
    packer = _Packer(packages, most_items)
    return Packed(msgpack.encode(packer.plain(value)), packer.left_out, packer.has_arrays)


def unpack(data: bytes, old: Any, packages: Collection[str], device: torch.device) -> Any:
    """It refills the `old` value where it can, and takes from that what was left out.

    A tensor goes to the device of the one that it replaces, or else to `device`.
    """
    return _Unpacker(packages, device).value(msgpack.decode(data), old)


class _Packer:
    def __init__(self, packages: Collection[str], most_items: float) -> None:
        self.left_out: list[str] = []
        self.has_arrays = False
        self._packages = packages
        self._room = most_items
        self._open: set[int] = set()

    def plain(self, value: Any) -> Any:
        """A scalar as it is, and anything else as a list that begins with its kind."""
        self._count(1)
        if type(value) in _SCALARS:
            return value
        if type(value) is int:
            return value if abs(value) < 2**63 else ["int", hex(value)]
        if id(value) not in self._open:
            self._open.add(id(value))
            found = self._array(value) or self._container(value)
            self._open.remove(id(value))
            if found:
                return found
        self.left_out.append(type(value).__name__)
        return ["left out"]

    def _array(self, value: Any) -> list[Any] | None:
        if isinstance(value, Tensor) and _is_value(value):
            self.has_arrays = True
            content = bytes_of(value.detach().cpu().resolve_conj().resolve_neg())
            return ["tensor", dtype_name(value.dtype), list(value.shape), content]
        if (type(value) is np.ndarray or isinstance(value, np.generic)) and (
            value.dtype.kind in "biufcSU"
        ):
            self._count(value.nbytes // _BYTES_AN_ITEM)
            self.has_arrays |= bool(value.shape)
            kind = "array" if type(value) is np.ndarray else "number"
            return [kind, value.dtype.str, list(value.shape), value.tobytes()]
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            return ["generator", _Packer((), float("inf")).plain(_state_of(value))]
        return None

    def _container(self, value: Any) -> list[Any] | None:
        if isinstance(value, dict):
            name = next(name for name, kind in _MAPS.items() if isinstance(value, kind))
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return [name, factory, *([self.plain(k), self.plain(v)] for k, v in value.items())]
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                items = list(map(self.plain, value))
                if kind in (set, frozenset):
                    items.sort(key=msgpack.encode)  # their order differs between processes
                return [name, getattr(value, "maxlen", None), *items]
        kind = type(value)
        if _is_record(kind, self._packages):
            return ["object", f"{kind.__module__}:{kind.__qualname__}", self.plain(vars(value))]
        return None

    def _count(self, items: int) -> None:
        self._room -= items
        if self._room < 0:
            raise TooMany


class _Unpacker:
    def __init__(self, packages: Collection[str], device: torch.device) -> None:
        self._packages = packages
        self._device = device

    def value(self, plain: Any, old: Any) -> Any:
        match plain:
            case ["left out"]:
                return old
            case ["int", digits]:
                return int(digits, 16)
            case ["tensor", dtype, shape, content]:
                raw = torch.from_numpy(np.frombuffer(content, np.uint8).copy())
                tensor = (
                    raw.view(getattr(torch, dtype)) if content else raw.to(getattr(torch, dtype))
                )
                return tensor.view(shape).to(
                    old.device if isinstance(old, Tensor) else self._device
                )
            case ["number", dtype, _, content]:
                return np.frombuffer(content, dtype)[0]
            case ["array", dtype, shape, content]:
                return np.frombuffer(content, dtype).reshape(shape).copy()
            case ["generator", state]:
                _set_state(old, self.value(state, None))
                return old
            case ["object", name, attributes]:
                return self._object(name, attributes, old)
            case [kind, factory, *pairs] if kind in _MAPS:
                return self._map(_MAPS[kind], factory, pairs, old)
            case [kind, most, *items]:
                return self._sequence(_SEQUENCES[kind], most, items, old)
        return plain

    def _map(self, kind: Any, factory: str | None, pairs: list[Any], old: Any) -> Any:
        if not isinstance(old, kind):
            old = (
                defaultdict(_FACTORIES[factory] if factory else None)
                if kind is defaultdict
                else kind()
            )
        keys = [self.value(key, None) for key, _ in pairs]
        values = [
            self.value(item, old.get(key)) for key, (_, item) in zip(keys, pairs, strict=True)
        ]
        old.clear()
        for key, value in zip(keys, values, strict=True):
            old[key] = value
        return old

    def _sequence(self, kind: Any, most: int | None, items: list[Any], old: Any) -> Any:
        is_ordered = isinstance(old, list | tuple | deque)
        earlier = dict(enumerate(old)) if is_ordered else {}
        values = [self.value(item, earlier.get(place)) for place, item in enumerate(items)]
        if kind in (list, deque, set) and isinstance(old, kind):
            old.clear()
            (old.update if kind is set else old.extend)(values)
            return old
        if kind is deque:
            return deque(values, most)
        return old._make(values) if hasattr(old, "_make") else kind(values)

    def _object(self, name: str, attributes: Any, old: Any) -> Any:
        module, _, path = name.partition(":")
        if f"{type(old).__module__}:{type(old).__qualname__}" != name:
            is_known = module == "types" or module.partition(".")[0] in self._packages
            kind: Any = reduce(getattr, path.split("."), sys.modules[module]) if is_known else None
            if not (isinstance(kind, type) and _is_record(kind, self._packages)):
                raise ValueError(f"{name:.100} is not one of the model's classes")
            old = kind() if kind is SimpleNamespace else object.__new__(kind)
        self.value(attributes, vars(old))
        return old


def _is_value(tensor: Tensor) -> bool:
    """Not a weight that is only referred to, nor of a layout that has no plain bytes."""
    if isinstance(tensor, nn.Parameter) or getattr(tensor, "is_elsewhere", False):
        return False
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and not tensor.is_meta


def _is_record(kind: Any, packages: Collection[str]) -> bool:
    """Whether its `__dict__` is all that an object of this class holds."""
    homes = {base.__module__.partition(".")[0] for base in kind.__mro__[:-1]} - {"abc", "typing"}
    is_own = bool(homes) and homes.issubset(packages) and not hasattr(kind, "__slots__")
    return kind is SimpleNamespace or is_own


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        assert isinstance(state, Mapping)
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state.cpu() if isinstance(state, Tensor) else state)
