"""Reaching the tensors inside nested values, and rebuilding each container in its own class."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hetero.errors import ConversionError

TensorFunction = Callable[[Tensor], Any]

_HOLDS_NO_TENSOR = (
    type(None), str, bytes, Number, Enum, range, slice, type(...), torch.dtype, torch.device,
)  # fmt: skip


def map_tensors(function: TensorFunction, value: Any, *, strict: bool = True) -> Any:
    """`value` with each tensor in it, at any depth, replaced by `function(tensor)`.

    Tuples, lists, mappings, named tuples and dataclasses keep their class, and come back as the
    same object if nothing in them changed. `value` itself is never modified. Any other object
    might hide a tensor, so it is an error; with `strict=False` it passes through.
    """
    try:
        return _map(function, value, strict)
    except RecursionError:
        raise ConversionError(
            f"cannot convert a '{type(value).__qualname__}' that contains itself or is nested "
            "this deeply; pass its tensors in a flatter structure"
        ) from None


def _map(function: TensorFunction, value: Any, strict: bool) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        items = [_map(function, item, strict) for item in value]
        unchanged = all(new is old for new, old in zip(items, value, strict=True))
        return value if unchanged else _rebuild_sequence(value, items)
    # Mappings before dataclasses: a transformers ModelOutput is both, and only setting an item
    # updates both views of it.
    if isinstance(value, Mapping):
        changes = _changed_entries(function, value, strict)
        return _rebuild_mapping(value, changes) if changes else value
    if isinstance(value, _HOLDS_NO_TENSOR):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
        changes = _changed_entries(function, fields, strict)
        return _rebuild_dataclass(value, changes) if changes else value
    if strict:
        raise ConversionError(
            f"cannot convert a value of type '{type(value).__qualname__}'; pass tensors, numbers, "
            "strings or None, or tuples, lists, dicts or dataclasses of them"
        )
    return value


def _changed_entries(function: TensorFunction, entries: Mapping, strict: bool) -> dict:
    return {
        key: new for key, old in entries.items() if (new := _map(function, old, strict)) is not old
    }


def _rebuild_sequence(original: tuple | list, items: list) -> Any:
    if isinstance(original, list):
        rebuilt = copy.copy(original)
        rebuilt[:] = items
        return rebuilt
    if isinstance(original, PackedSequence) and isinstance(items[1], Tensor):
        items[1] = items[1].cpu()  # torch keeps batch_sizes on the CPU, wherever the data is
    # A named tuple takes its fields one by one, so it is made through _make.
    return getattr(original, "_make", type(original))(items)


def _rebuild_mapping(original: Any, changes: dict) -> Mapping:
    if not isinstance(original, MutableMapping):
        return type(original)({**original, **changes})
    rebuilt = copy.copy(original)  # keeps attributes, such as a defaultdict's factory
    for key, item in changes.items():
        rebuilt[key] = item
    return rebuilt


def _rebuild_dataclass(original: Any, changes: dict) -> Any:
    # Not dataclasses.replace, which runs __post_init__ again and refuses init=False fields.
    rebuilt = copy.copy(original)
    for name, item in changes.items():
        object.__setattr__(rebuilt, name, item)
    return rebuilt
