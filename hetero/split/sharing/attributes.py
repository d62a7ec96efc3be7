"""Keeps the plain attributes of a worker's modules the same there and in the caller.

`training` is one, as is a dropout rate that the caller lowers, or an auxiliary loss that a forward
leaves on its module for the parent to read. A call carries only the changes, in both directions.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from hetero.adapters.host import OUTER_DEVICE
from hetero.compat import version_of
from hetero.errors import ModuleError
from hetero.spec.device_maps import dotted
from hetero.split.results.kept_tensors import KeptTensor
from hetero.split.sharing.changes import (
    Contents,
    Fingerprint,
    Snapshot,
    is_mutable,
    parts_of,
)
from hetero.split.sharing.hugging_face import HOOKS_INSTALLED_FLAG
from hetero.split.sharing.inventory import Callee, Inventory, Paths
from hetero.split.sharing.pickling import SharedObjects

PROXY_ATTRIBUTE = "_hetero_place"

_OF_ONE_SIDE = {
    *(vars(nn.Module()).keys() - {"training"}),
    *("_compiled_call_impl", "_flat_weights", "_flat_weight_refs"),  # torch derives these
    HOOKS_INSTALLED_FLAG,
    OUTER_DEVICE,
    PROXY_ATTRIBUTE,
}


class Wrapped(Exception):
    """Names a submodule that the caller has put inside a new one since it moved, as LoRA does."""


class Change(NamedTuple):
    path: str
    name: str
    value: Any = None
    is_in_place: bool = False
    is_removal: bool = False


class _Watch:
    """One attribute's value as the other side last knew it."""

    def __init__(self, value: Any, shared: SharedObjects) -> None:
        self.value = value
        parts = [part for part in parts_of(value, (nn.Module, np.ndarray)) if part not in shared]
        self.versions = [(part, version_of(part)) for part in parts if isinstance(part, Tensor)]
        self.objects = [part for part in parts if not isinstance(part, Tensor)]
        self.snapshot = Snapshot(self.objects)

    def has_tensors_to_send(self, with_graphs: bool) -> bool:
        """One that is part of a graph, or another worker's weight, is an input of every forward."""
        return any(
            version_of(tensor) != version
            or (with_graphs and (tensor.requires_grad or type(tensor) not in (Tensor, KeptTensor)))
            for tensor, version in self.versions
        )


class Attributes:
    def __init__(self, inventory: Inventory) -> None:
        self._modules = modules = inventory.modules
        self._shared = shared = inventory.shared
        self._members = {path: _members_of(module) for path, module in modules.items()}
        self._watches = {
            path: {name: _Watch(value, shared) for name, value in plain_attributes(module).items()}
            for path, module in modules.items()
        }
        # These save going through a callee's attributes one by one, for as long as none changes.
        self._unchanged: dict[Paths, tuple[Fingerprint, list[_Watch]]] = {}

    def changes(self, callee: Callee, with_graphs: bool = False) -> list[Change]:
        """What the other side does not know yet. `mark_sent` once they are on their way."""
        if callee.paths in self._unchanged:
            fingerprint, with_tensors = self._unchanged[callee.paths]
            if fingerprint.matches() and not (
                with_tensors and any(w.has_tensors_to_send(with_graphs) for w in with_tensors)
            ):
                return []
        found = [change for path in callee.modules for change in self._of_one(path, with_graphs)]
        if not found:
            self._take_fingerprint(callee)
        return found

    def mark_sent(self, changes: Iterable[Change]) -> None:
        for path, name, *_ in changes:
            self._unchanged.clear()
            values = vars(self._modules[path])
            if name in values:
                self._watches[path][name] = _Watch(values[name], self._shared)
            else:
                self._watches[path].pop(name, None)

    def mark_unsent(self, changes: Iterable[Change]) -> None:
        """These may never have arrived, so report them again."""
        for path, name, *_ in changes:
            self._unchanged.clear()
            self._watches[path][name] = _Watch(object(), self._shared)

    def mark_all_unsent(self) -> None:
        watches = self._watches.items()
        self.mark_unsent([Change(path, name) for path, names in watches for name in names])

    def apply(self, changes: list[Change]) -> None:
        """Make the changes that the other side made."""
        refilled = set()
        for change in changes:
            values = vars(self._modules[change.path])
            old = values.get(change.name)
            if change.is_removal:
                values.pop(change.name, None)
            elif change.is_in_place and type(old) is type(change.value) and is_mutable(old):
                Contents.of(change.value).put_into(old)
                refilled.add(id(old))
            else:
                values[change.name] = change.value
        self.mark_sent(changes)
        if refilled:  # many modules may share the object, as they do a model's config
            sharing = [
                Change(path, name)
                for path, watches in self._watches.items()
                for name, watch in watches.items()
                if id(watch.value) in refilled
            ]
            self.mark_sent(sharing)

    def _of_one(self, path: str, with_graphs: bool) -> list[Change]:
        self._check_members(path)
        watches, values = self._watches[path], plain_attributes(self._modules[path])
        found = [Change(path, name, is_removal=True) for name in watches.keys() - values]
        for name, value in values.items():
            watch = watches.get(name)
            if watch is None or watch.value is not value:
                found.append(Change(path, name, value))
            elif (watch.objects and watch.snapshot.changes()) or (
                watch.versions and watch.has_tensors_to_send(with_graphs)
            ):
                found.append(Change(path, name, value, is_in_place=True))
        return found

    def _take_fingerprint(self, callee: Callee) -> None:
        watches = [watch for path in callee.modules for watch in self._watches[path].values()]
        objects = list({id(part): part for watch in watches for part in watch.objects}.values())
        for module in callee.modules.values():
            objects += module, module._modules, module._parameters
        self._unchanged[callee.paths] = Fingerprint(objects), [w for w in watches if w.versions]

    def _check_members(self, path: str) -> None:
        before, now = self._members[path], _members_of(self._modules[path])
        for name in before.keys() | now.keys():
            if (old := before.get(name)) is not (new := now.get(name)):
                is_wrapped = isinstance(new, nn.Module) and any(m is old for m in new.modules())
                raise Wrapped(dotted(path, name)) if is_wrapped else replaced(dotted(path, name))


def replaced(name: str) -> ModuleError:
    return ModuleError(
        f"'{name}' was added, removed or replaced after its module moved to a worker; make that "
        "change before splitting the model, or after hetero.gather(model)",
        name,
    )


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _OF_ONE_SIDE}


def _members_of(module: nn.Module) -> dict[str, Any]:
    return {**module._modules, **module._parameters}
