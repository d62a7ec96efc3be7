"""What splitting must know of how transformers records hidden states and attention maps.

It does so with forward hooks, installed on first use and never removed. Nothing here imports
transformers: where it is not loaded, no module is one of its models.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

_RECORDING = "transformers.utils.output_capturing"

HOOKS_INSTALLED_FLAG = "_output_capturing_hooks_installed"
"""Hooks do not travel, so neither may the attribute that says a model has them."""


def is_idle_recorder(hook: Callable[..., Any]) -> bool:
    """Whether this is a recording hook, at a time when nothing is being recorded."""
    if getattr(hook, "__module__", None) != _RECORDING:
        return False
    return not sys.modules[_RECORDING]._active_collector.get()


def prepare_recording(modules: Iterable[nn.Module]) -> None:
    """Do for unpickled models what their constructor did; else they would record nothing."""
    for module in modules:
        vars(module).pop(HOOKS_INSTALLED_FLAG, None)
        if _RECORDING in sys.modules and hasattr(module, "_can_record_outputs"):
            registry = sys.modules[_RECORDING]._CAN_RECORD_REGISTRY
            registry.update({str(type(module)): module._can_record_outputs})
