"""Reaching the tensors inside nested values, and rebuilding each container in its own class."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from itertools import chain
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hetero.errors import ConversionError

_HOLDS_NO_TENSOR = (
    type(None), str, bytes, Number, Enum, range, slice, type(...), torch.dtype, torch.device,
)  # fmt: skip
_LONG = 16


def map_tensors(
    function: Callable[[Any], Any],
    value: Any,
    *,
    strict: bool = True,
    leaves: type | tuple[type, ...] = Tensor,
) -> Any:
    """`value` with each tensor in it, at any depth, replaced by `function(tensor)`.

    Tuples, lists, mappings, named tuples and dataclasses keep their class, and come back as the
    same object if nothing in them changed. `value` itself is never modified. Any other object
    might hide a tensor, so it is an error; with `strict=False` it passes through. `leaves` is what
    counts as a tensor.
    """
    try:
        return _map(value, function, strict, leaves)
    except RecursionError:
        raise ConversionError(
            f"cannot convert a '{type(value).__qualname__}' that contains itself or is nested "
            "this deeply; pass its tensors in a flatter structure"
        ) from None


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that can be reached in `value`, in order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value, strict=False)
    return found


def _map(
    value: Any, function: Callable[[Any], Any], strict: bool, leaves: type | tuple[type, ...]
) -> Any:
    if isinstance(value, leaves):
        return function(value)
    if type(value) is list and len(value) > _LONG and _is_texts(value):
        return value
    entries = _entries(value)
    if entries is None:
        if strict and not isinstance(value, _HOLDS_NO_TENSOR):
            raise ConversionError(
                f"cannot convert a value of type '{type(value).__qualname__}'; pass tensors, "
                "numbers, strings or None, or tuples, lists, dicts or dataclasses of them"
            )
        return value
    changes = {}
    for key, old in entries:
        new = _map(old, function, strict, leaves)
        if torch.compiler.is_compiling() or new is not old:  # it cannot trace `is` on a tuple
            changes[key] = new
    return _rebuild(value, changes) if changes else value


def _is_texts(items: list) -> bool:
    """A batch of texts, of files, or of lists of those. Its loops run in C."""
    kinds = set(map(type, items))
    if kinds == {list}:
        kinds = set(map(type, chain.from_iterable(items)))
    return kinds <= {str, bytes}


def _entries(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's keys with their items, or None for anything else."""
    if isinstance(value, (tuple, list)):
        return enumerate(value)
    # Mappings before dataclasses: a transformers ModelOutput is both, and only setting an item
    # updates both views of it.
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(item.name, getattr(value, item.name, None)) for item in dataclasses.fields(value)]
    return None


def _rebuild(original: Any, changes: dict) -> Any:
    if isinstance(original, tuple):
        return _rebuild_tuple(original, [changes.get(i, item) for i, item in enumerate(original)])
    if type(original) is dict:
        return {**original, **changes}
    if isinstance(original, Mapping) and not isinstance(original, (dict, UserDict)):
        mapping_class: Any = type(original)
        return mapping_class({**original, **changes})  # a copy might share its items' storage
    if type(original) is list:
        return [changes.get(i, item) for i, item in enumerate(original)]
    # A copy keeps what a constructor would not: a defaultdict's factory, or init=False fields.
    rebuilt = copy.copy(original)
    for key, item in changes.items():
        if isinstance(rebuilt, (list, dict, UserDict)):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)  # a dataclass may be frozen
    return rebuilt


def _rebuild_tuple(original: tuple, items: list) -> tuple:
    if isinstance(original, PackedSequence) and isinstance(items[1], Tensor):
        items[1] = items[1].cpu()  # torch keeps batch_sizes on the CPU, wherever the data is
    if hasattr(original, "_make"):  # a named tuple's constructor takes its fields one by one
        return original._make(items)
    return type(original)(items)
