"""Notices that a `forward` has kept something, which another batch could then overwrite."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from hetero.split import changes
from hetero.split.attributes import plain_attributes
from hetero.worker.weights import is_elsewhere


class StateWatch:
    """Tells whether anything has written to a model's attributes, buffers or hooks."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._may_have_moved_buffers = False
        self._has_statistics = any(
            each._buffers.keys() - each._non_persistent_buffers_set for each in model.modules()
        )
        self._look()

    def note_forward(self) -> None:
        """A batch norm on another worker does not say when it has written."""
        self._may_have_moved_buffers |= self._has_statistics and self._model.training

    def __call__(self) -> bool:
        has_changed, self._may_have_moved_buffers = self._may_have_moved_buffers, False
        if self._fingerprint.suspects() or self._versions != self._current_versions():
            self._look()
            return True
        return has_changed

    def _look(self) -> None:
        modules = list(self._model.modules())
        hooks = [table for e in modules for table in (e._forward_hooks, e._forward_pre_hooks)]
        tables: list[Mapping[Any, Any]] = [*map(plain_attributes, modules), *hooks]
        values = [value for table in tables for value in table.values()]
        captured = [each for value in values for each in _captured_by(value)]
        state = _parts_of([*hooks, *values, *captured])
        objects = [each for each in state if not isinstance(each, Tensor)]
        objects += [each for each in captured if isinstance(each, CellType)]
        self._fingerprint = changes.Fingerprint(
            [*modules, *(e._buffers for e in modules), *objects]
        )
        tensors = [each for each in (*state, *self._model.buffers()) if isinstance(each, Tensor)]
        self._tensors = [each for each in tensors if not is_elsewhere(each)]
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return list(map(changes.version_of, self._tensors))


def state_of(modules: Iterable[nn.Module]) -> list[Any]:
    """The tensors and the mutable objects in their plain attributes."""
    return _parts_of(value for each in modules for value in plain_attributes(each).values())


def _parts_of(values: Iterable[Any]) -> list[Any]:
    return list(changes.parts_of(tuple(values), (nn.Module, nn.Parameter, np.ndarray)))


def _captured_by(function: Any) -> Iterator[Any]:
    """Where a hook can keep an activation, apart from its module and global variables."""
    if isinstance(function, partial):
        yield from (*function.args, function.keywords, *_captured_by(function.func))
    elif isinstance(function, MethodType):
        yield function.__self__
    elif isinstance(function, FunctionType) and not f"{function.__module__}".startswith("hetero."):
        cells = function.__closure__ or ()
        yield from (*cells, *gc.get_referents(*cells))
