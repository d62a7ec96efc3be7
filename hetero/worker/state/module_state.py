"""What a user's modules hold beside their weights: extra state, attributes and unsaved buffers.

Extra state is saved with the weights, as torch does. The rest is saved with the optimizer's state,
as far as it has changed since the modules were built, so that a new worker goes on from there.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hetero import compat
from hetero.errors import InputError, ModuleError, summarize
from hetero.storage.packing import GENERATORS, Packed, TooMany, pack, unpack
from hetero.worker.state.weights import EXTRA_STATE, is_elsewhere, is_plain, is_users

PACKED = ":msgpack"
_ATTRIBUTE, _BUFFER = ":attribute", ":buffer"
_MOST_ITEMS = 200_000  # a larger attribute is taken for a constant, such as a vocabulary
_TORCHS_OWN = {*vars(nn.Module()), "_compiled_call_impl", "_flat_weights", "_flat_weight_refs"}
_TORCHS_OWN.add("forward")  # a compiled one


class Built(NamedTuple):
    """One value as its module was built."""

    checksum: int
    left_out: int
    has_arrays: bool

    @classmethod
    def of(cls, packed: Packed) -> "Built":
        return cls(zlib.crc32(packed.data), len(packed.left_out), packed.has_arrays)


class Attributes:
    """Those of the user's classes, by names such as `model.head.steps:attribute`."""

    def __init__(
        self, parts: Mapping[str, nn.Module], device: torch.device, only_buffers: bool = False
    ) -> None:
        self.parts = {path: part for path, part in parts.items() if is_users(part)}
        self.packages = {
            kind.__module__.partition(".")[0]
            for part in self.parts.values()
            for kind in type(part).__mro__
        } - {"torch", "builtins"}
        self._device = device
        self._only_buffers = only_buffers

    def values(self) -> Iterator[tuple[str, Any]]:
        for path, part in self.parts.items():
            for key, value in () if self._only_buffers else vars(part).items():
                if key not in _TORCHS_OWN and not f"{key}".startswith("_hetero"):
                    yield f"{path}.{key}{_ATTRIBUTE}", value
            for key, buffer in part._buffers.items():
                is_here = buffer is not None and not is_elsewhere(buffer)
                if is_here and key in part._non_persistent_buffers_set:
                    yield f"{path}.{key}{_BUFFER}", buffer

    def packed(self) -> dict[str, Packed | None]:
        """None for one that is too large to follow."""
        found: dict[str, Packed | None] = {}
        for name, value in self.values():
            found[name] = None
            with contextlib.suppress(TooMany, RecursionError):
                found[name] = pack(value, self.packages, _MOST_ITEMS)
        return found

    def changed_since(self, before: Mapping[str, Packed | None]) -> list[str]:
        now = self.packed()
        return [name for name in now | dict(before) if now.get(name, ()) != before.get(name, ())]

    def is_generator(self, name: str) -> bool:
        path, _, key = name.removesuffix(_ATTRIBUTE).rpartition(".")
        return name.endswith(_ATTRIBUTE) and isinstance(vars(self.parts[path]).get(key), GENERATORS)

    def put(self, name: str, data: bytes) -> None:
        """It ignores a name whose module is not here."""
        path, _, key = name.rpartition(":")[0].rpartition(".")
        if (part := self.parts.get(path)) is None:
            return
        if name.endswith(_ATTRIBUTE) and not self._only_buffers:
            vars(part)[key] = unpack(data, vars(part).get(key), self.packages, self._device)
        elif name.endswith(_BUFFER):
            old = part._buffers.get(key)
            if old is None or not is_elsewhere(old):
                new = unpack(data, old, (), self._device)
                if old is None:
                    part.register_buffer(key, new, persistent=False)
                else:
                    old.data = new


class ModuleState:
    """A worker that holds the parts of a `device_map` leaves all but buffers to the model's own."""

    def __init__(
        self, modules: Mapping[str, nn.Module], device: torch.device, holds_parts: bool = False
    ) -> None:
        parts = dict(named_parts(modules))
        self._device = device
        self._attributes = Attributes(parts, device, only_buffers=holds_parts)
        self._with_extra_state = {
            f"{path}.{EXTRA_STATE}": part
            for path, part in ({} if holds_parts else parts).items()
            if type(part).get_extra_state is not nn.Module.get_extra_state
        }
        packed = self._attributes.packed()
        self._built = {name: value and Built.of(value) for name, value in packed.items()}

    def exists(self) -> bool:
        return bool(self._attributes.parts or self._with_extra_state)

    def as_built(self) -> dict[str, tuple[int, bool]]:
        """The checksum of each value, and whether it holds a tensor or an array."""
        return {k: (built.checksum, built.has_arrays) for k, built in self._built.items() if built}

    def declared(self) -> list[object]:
        """It differs once a forward has changed a saved buffer or extra state of the user's."""
        parts = self._attributes.parts.values()
        saved = (
            buffer
            for part in parts
            for key, buffer in part._buffers.items()
            if not (
                buffer is None or key in part._non_persistent_buffers_set or is_elsewhere(buffer)
            )
        )
        packages = self._attributes.packages
        return [
            *((id(buffer), compat.version_of(buffer)) for buffer in saved),
            *(pack(value, packages).data for value in self.extra_values().values()),
        ]

    def has_changed(self) -> bool:
        """Extra state counts as changed, since it may stand for anything."""
        return bool(self._with_extra_state or self.changes())

    def changes(self) -> dict[str, Tensor]:
        """The attributes and unsaved buffers that are no longer as they were built."""
        changed, opened = {}, set()
        for name, value in self._attributes.values():
            built = self._built.get(name, Built(0, 0, False))
            if built is None:
                continue
            packed = pack(value, self._attributes.packages)
            is_new_generator = isinstance(value, GENERATORS) and name not in self._built
            if len(packed.left_out) > built.left_out or is_new_generator:
                opened.add(name.rpartition(".")[0])
            elif Built.of(packed) != built:
                changed[name] = value, packed.data
        # A module that opened something on first use must do so again, whatever its flag says.
        return {
            name: _as_tensor(data)
            for name, (value, data) in changed.items()
            if not (type(value) is bool and name.rpartition(".")[0] in opened)
        }

    def whole(self) -> dict[str, Tensor]:
        return self.changes() | self.extra_state()

    def extra_state(self) -> dict[str, Tensor]:
        """A tensor under torch's name for it, and any other value packed."""
        return self.packed_extra_state(self.extra_values())

    def extra_values(self) -> dict[str, Any]:
        return {name: part.get_extra_state() for name, part in self._with_extra_state.items()}

    def packed_extra_state(self, values: Mapping[str, Any]) -> dict[str, Tensor]:
        state = {}
        for name in values.keys() & self._with_extra_state.keys():
            if isinstance(value := values[name], Tensor) and is_plain(value):
                state[name] = value.detach()
                continue
            packed = pack(value, self._attributes.packages)
            if packed.left_out:
                raise ModuleError(
                    f"'{name}' holds a {packed.left_out[0]}, which cannot be saved; let "
                    "get_extra_state give plain data, tensors, arrays or objects of your own",
                    name,
                )
            state[name + PACKED] = _as_tensor(packed.data)
        return state

    def load(self, saved: Mapping[str, Tensor]) -> None:
        """From `changes` and `extra_state`. Extra state goes last, and so has the last word."""
        for name in sorted(saved, key=is_extra_state):
            try:
                self._load(name, saved[name])
            except Exception as error:
                raise InputError(
                    f"the saved '{name}' does not fit its module ({summarize(error):.200})", name
                ) from error

    def _load(self, name: str, saved: Tensor) -> None:
        if not is_extra_state(name):
            self._attributes.put(name, saved.numpy(force=True).tobytes())
        elif (part := self._with_extra_state.get(name.removesuffix(PACKED))) is not None:
            if name.endswith(PACKED):
                data = saved.numpy(force=True).tobytes()
                part.set_extra_state(unpack(data, None, self._attributes.packages, self._device))
            else:
                part.set_extra_state(saved.to(self._device, copy=True))


def named_parts(modules: Mapping[str, nn.Module]) -> Iterable[tuple[str, nn.Module]]:
    return (pair for prefix, root in modules.items() for pair in root.named_modules(prefix=prefix))


def is_extra_state(name: str) -> bool:
    return name.removesuffix(PACKED).endswith(f".{EXTRA_STATE}")


def is_module_state(name: str) -> bool:
    return is_extra_state(name) or name.endswith((_ATTRIBUTE, _BUFFER))


def _as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())
