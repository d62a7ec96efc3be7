"""Keeps the plain attributes of a worker's modules the same there and in the caller.

`training` is one, as is a dropout rate that the caller lowers, or an auxiliary loss that a forward
leaves on its module for the parent to read. Each call carries the changes, in both directions.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from hetero.errors import ModuleError
from hetero.split.results.kept_tensors import KeptTensor
from hetero.split.sharing.changes import (
    Contents,
    Fingerprint,
    Snapshot,
    is_mutable,
    parts_of,
    version_of,
)
from hetero.split.sharing.hugging_face import HOOKS_INSTALLED_FLAG
from hetero.split.sharing.pickling import SharedObjects

PROXY_ATTRIBUTE = "_hetero_place"

_OF_ONE_SIDE = {
    *(vars(nn.Module()).keys() - {"training"}),
    *("_compiled_call_impl", "_flat_weights", "_flat_weight_refs"),  # torch derives these
    HOOKS_INSTALLED_FLAG,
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
        self._versions = [(part, version_of(part)) for part in parts if isinstance(part, Tensor)]
        self.objects = [part for part in parts if not isinstance(part, Tensor)]
        self._snapshot = Snapshot(self.objects)
        self._has_parts = bool(parts)

    def was_changed_in_place(self) -> bool:
        return self._has_parts and (self.has_changed_tensors() or bool(self._snapshot.changes()))

    @property
    def has_tensors(self) -> bool:
        return bool(self._versions)

    def has_changed_tensors(self) -> bool:
        return any(version_of(tensor) != version for tensor, version in self._versions)

    def has_live_tensors(self) -> bool:
        """Part of a graph, or another worker's weight: an input of every call."""
        return self._has_parts and any(
            tensor.requires_grad or type(tensor) not in (Tensor, KeptTensor)
            for tensor, _ in self._versions
        )


class _Unchanged(NamedTuple):
    """Saves going through a module's attributes one by one, for as long as none changes."""

    fingerprint: Fingerprint
    with_tensors: list[_Watch]

    def still_holds(self, with_live_tensors: bool) -> bool:
        return not self.fingerprint.suspects() and not any(
            watch.has_changed_tensors() or (with_live_tensors and watch.has_live_tensors())
            for watch in self.with_tensors
        )


class Attributes:
    def __init__(self, modules: Mapping[str, nn.Module], shared: SharedObjects) -> None:
        self._modules = modules
        self._shared = shared
        self._unchanged: dict[str, _Unchanged] = {}  # by the first of the paths
        self._members = {path: _members_of(module) for path, module in modules.items()}
        self._watches = {
            path: {name: _Watch(value, shared) for name, value in plain_attributes(module).items()}
            for path, module in modules.items()
        }

    def changes(self, paths: Sequence[str], with_live_tensors: bool = False) -> list[Change]:
        """What the other side does not know yet. `note` them once they are on their way.

        `paths` are a module's own, and then those of all its descendants.
        """
        unchanged = self._unchanged.get(paths[0])
        if unchanged is not None and unchanged.still_holds(with_live_tensors):
            return []
        found = []
        for path in paths:
            self._check_members(path)
            watches, values = self._watches[path], plain_attributes(self._modules[path])
            found += [Change(path, name, is_removal=True) for name in watches.keys() - values]
            for name, value in values.items():
                watch = watches.get(name)
                if watch is None or watch.value is not value:
                    found.append(Change(path, name, value))
                elif watch.was_changed_in_place() or (
                    with_live_tensors and watch.has_live_tensors()
                ):
                    found.append(Change(path, name, value, is_in_place=True))
        if not found:
            self._note_unchanged(paths)
        return found

    def note(self, changes: Iterable[Change]) -> None:
        for path, name, *_ in changes:
            self._unchanged.clear()
            values = vars(self._modules[path])
            if name in values:
                self._watches[path][name] = _Watch(values[name], self._shared)
            else:
                self._watches[path].pop(name, None)

    def doubt(self, changes: Iterable[Change]) -> None:
        """These may never have arrived, so report them again."""
        for path, name, *_ in changes:
            self._unchanged.clear()
            self._watches[path][name] = _Watch(object(), self._shared)

    def doubt_all(self) -> None:
        self.doubt([Change(path, name) for path, names in self._watches.items() for name in names])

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
        self.note(changes)
        if refilled:  # many modules may share the object, as they do a model's config
            self.note(
                [
                    Change(path, name)
                    for path, watches in self._watches.items()
                    for name, watch in watches.items()
                    if id(watch.value) in refilled
                ]
            )

    def _note_unchanged(self, paths: Sequence[str]) -> None:
        watches = [watch for path in paths for watch in self._watches[path].values()]
        objects = list({id(each): each for watch in watches for each in watch.objects}.values())
        for module in map(self._modules.__getitem__, paths):
            objects += module, module._modules, module._parameters
        with_tensors = [watch for watch in watches if watch.has_tensors]
        self._unchanged[paths[0]] = _Unchanged(Fingerprint(objects), with_tensors)

    def _check_members(self, path: str) -> None:
        before, now = self._members[path], _members_of(self._modules[path])
        for name in before.keys() | now.keys():
            if (old := before.get(name)) is not (new := now.get(name)):
                is_wrapped = isinstance(new, nn.Module) and any(e is old for e in new.modules())
                raise Wrapped(dotted(path, name)) if is_wrapped else replaced(dotted(path, name))


def replaced(name: str) -> ModuleError:
    return ModuleError(
        f"'{name}' was added, removed or replaced after its module moved to a worker; make that "
        "change before splitting the model, or after hetero.gather(model)",
        name,
    )


def dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _OF_ONE_SIDE}


def _members_of(module: nn.Module) -> dict[str, Any]:
    return {**module._modules, **module._parameters}
