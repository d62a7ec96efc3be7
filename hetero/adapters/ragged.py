"""Jagged nested tensors, taken apart and put together. torch has few operators for their rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetero.compat import ragged_dim, silence_jagged_warning

silence_jagged_warning()


def is_jagged(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_nested


def jagged(values: Tensor, offsets: Tensor) -> Tensor:
    """Row `i` is `values[offsets[i] : offsets[i + 1]]`. Gradients pass through."""
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def with_lengths(values: Tensor, lengths: Tensor) -> Tensor:
    return jagged(values, torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]))


def parts_of(tensor: Any) -> tuple[Tensor, Tensor]:
    """The values and offsets of any nested tensor, with no gap before or between its rows."""
    if tensor.layout is torch.jagged and tensor.lengths() is None and ragged_dim(tensor) == 1:
        values, offsets = tensor.values(), tensor.offsets()
        if int(offsets[0]) == 0 and int(offsets[-1]) == len(values):
            return values, offsets
    rows = tensor.unbind()
    ends = torch.tensor([0, *map(len, rows)], device=tensor.device).cumsum(0)
    return torch.cat(rows), ends


def aligned(values: Sequence[Any]) -> list[Any]:
    """torch combines two jagged tensors only if they have the very same tensor of offsets."""
    results, seen = list(values), list[Tensor]()
    for place, value in enumerate(values):
        if is_jagged(value):
            items, offsets = parts_of(value)
            seen.append(next((known for known in seen if torch.equal(known, offsets)), offsets))
            results[place] = jagged(items, seen[-1])
    return results


def rows_of(tensor: Tensor) -> Sequence[Tensor]:
    values, offsets = parts_of(tensor)
    return values.split(offsets.diff().tolist())


def take(tensor: Tensor, rows: slice | Tensor) -> Tensor:
    values, offsets = parts_of(tensor)
    starts, lengths = offsets[:-1][rows], offsets.diff()[rows]
    shifts = (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
    places = shifts + torch.arange(len(shifts), device=shifts.device)
    return with_lengths(values.index_select(0, places), lengths)


def join(tensors: Sequence[Tensor]) -> Tensor:
    values, offsets = zip(*map(parts_of, tensors), strict=True)
    filled = [part for part in values if len(part)] or values[:1]  # `[[]]` shows no item's shape
    return with_lengths(torch.cat(filled), torch.cat([part.diff() for part in offsets]))
