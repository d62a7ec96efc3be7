"""One snapshot of a split model's training, and of what its loop keeps beside the weights."""

import copy
import gc
import random
import shutil
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hetero.storage.packing import Packed
from hetero.storage.tensor_file import writing
from hetero.worker.state.module_state import Attributes
from hetero.worker.training.optimizer_shard import settings_of

_MODEL = "model"


class Snapshot:
    """It is taken within an optimizer's step, so the loop has yet to finish that round.

    What the loop then changes is therefore kept later: the attributes at the next forward, and an
    optimizer's settings and schedulers at its next step. Until then they need no restoring.
    """

    def __init__(self, folder: Path, step: int, expected: "weakref.WeakSet[Optimizer]") -> None:
        self.folder = folder
        self.step = step
        self.expected = weakref.WeakSet(expected)  # the optimizers that took its last step
        self._generators = torch.get_rng_state(), random.getstate(), np.random.get_state()
        self._attributes: dict[str, Packed | None] | None = None
        self._settings: weakref.WeakKeyDictionary[Optimizer, list[dict[str, Any]]]
        self._settings = weakref.WeakKeyDictionary()
        self._schedulers: weakref.WeakKeyDictionary[Any, dict[str, Any]]
        self._schedulers = weakref.WeakKeyDictionary()

    def weights(self, holder: int | str) -> Path:
        return self.folder / f"{holder}.safetensors"

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def keep_state(self, optimizer: Optimizer) -> None:
        saved, path = optimizer.state_dict(), self._state(optimizer)
        with writing(path), path.open("wb") as file:
            torch.save(saved["state"], file)

    def keep_attributes(self, model: nn.Module) -> None:
        if self._attributes is None:
            self._attributes = _attributes_of(model).packed()

    def keep_settings(self, optimizer: Optimizer, schedulers: "weakref.WeakSet[Any]") -> None:
        if optimizer not in self._settings:
            self._settings[optimizer] = settings_in(optimizer)
            for scheduler in schedulers:
                self._schedulers[scheduler] = _copy_of_state(scheduler)

    def restore_optimizer(self, optimizer: Optimizer) -> None:
        groups = Optimizer.state_dict(optimizer)["param_groups"]
        for group, kept in zip(groups, self._settings.get(optimizer, ()), strict=False):
            for key in settings_of(group):
                del group[key]
            group.update(copy.deepcopy(kept))
        state = torch.load(self._state(optimizer), weights_only=False)
        optimizer.load_state_dict({"state": state, "param_groups": groups})

    def restore_loop(self, model: nn.Module) -> None:
        for scheduler, state in self._schedulers.items():
            vars(scheduler).update({key: copy.copy(value) for key, value in state.items()})
        attributes, kept = _attributes_of(model), self._attributes or {}
        for name in attributes.changed_since(kept):
            if (packed := kept.get(name)) and not packed.left_out:
                attributes.put(name, packed.data)
        torch.set_rng_state(self._generators[0])
        random.setstate(self._generators[1])
        np.random.set_state(self._generators[2])

    def _state(self, optimizer: Optimizer) -> Path:
        return self.folder / f"{id(optimizer)}.pt"


def settings_in(optimizer: Optimizer) -> list[dict[str, Any]]:
    return copy.deepcopy(list(map(settings_of, optimizer.param_groups)))


def schedulers_of(optimizer: Optimizer) -> "weakref.WeakSet[Any]":
    """An optimizer does not know its schedulers, so this searches the heap, which is slow."""
    found = (value for value in gc.get_objects() if issubclass(type(value), LRScheduler))
    return weakref.WeakSet(
        scheduler for scheduler in found if getattr(scheduler, "optimizer", None) is optimizer
    )


def _copy_of_state(scheduler: Any) -> dict[str, Any]:
    """Its numbers and lists. It shares its optimizer, its functions and the schedulers within."""
    state = vars(scheduler).items()
    return {k: copy.copy(v) for k, v in state if isinstance(v, int | float | list | None)}


def _attributes_of(model: nn.Module) -> Attributes:
    return Attributes(dict(model.named_modules(prefix=_MODEL)), torch.device("cpu"))
