"""Counting, joining and splitting the rows of a batch: tensors and lists of texts, by name."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hetero.adapters import map_tensors, tensors_in
from hetero.errors import InputError

Batch = dict[str, Any]


def has_rows(value: Any) -> bool:
    """A scalar input has none, and goes to every part of a batch whole."""
    return not isinstance(value, Tensor) or value.dim() > 0


def count_rows(batch: Mapping[str, Any]) -> int:
    """The length that all inputs share."""
    rows = {name: len(value) for name, value in batch.items() if has_rows(value)}
    first = next(iter(rows), None)
    for name, count in rows.items():
        if first is not None and count != rows[first]:
            raise InputError(
                f"input '{name}' has {count} rows but '{first}' has {rows[first]}; "
                "a batch needs the same number in each",
                field=f"inputs.{name}",
            )
        if count == 0:
            raise InputError(f"input '{name}' has no rows to train on", field=f"inputs.{name}")
    return 1 if first is None else rows[first]


def take_rows(batch: Mapping[str, Any], rows: slice | Tensor) -> Batch:
    """`rows` is a range of rows, or their numbers."""

    def take(value: Any) -> Any:
        if isinstance(rows, slice):
            return value[rows]
        if isinstance(value, Tensor):
            return value.index_select(0, rows)
        return [value[row] for row in rows.tolist()]

    return {name: take(value) if has_rows(value) else value for name, value in batch.items()}


def join_rows(parts: Sequence[Batch]) -> Batch:
    joined = dict(parts[0])
    for name, first in joined.items():
        if has_rows(first):
            values = [part[name] for part in parts]
            joined[name] = [*chain(*values)] if isinstance(first, list) else torch.cat(values)
    return joined


def split_rows(outputs: Batch, sizes: list[int]) -> list[Batch] | None:
    """Each part's rows of every output, or None if some output does not have those rows."""
    if not _is_all_rows(outputs, sum(sizes)):
        return None
    is_flat = {*map(type, outputs.values())} == {Tensor}
    tensors = outputs.values() if is_flat else tensors_in(outputs)
    shares = zip(*[tensor.split_with_sizes(sizes) for tensor in tensors], strict=True)
    if is_flat:
        return [dict(zip(outputs, share, strict=True)) for share in shares]
    return [map_tensors(partial(_next_piece, iter(share)), outputs) for share in shares]


def _next_piece(pieces: Any, whole: Tensor) -> Tensor:
    return next(pieces)


def _is_all_rows(value: Any, count: int) -> bool:
    """Anything but a tensor, such as a number, might tell one caller about another's rows."""
    if isinstance(value, Tensor):
        return value.shape[:1] == (count,) and value.layout == torch.strided
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(_is_all_rows(each, count) for each in value)
    return False
