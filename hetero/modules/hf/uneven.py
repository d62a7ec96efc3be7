"""Batches whose rows differ in shape, as clips and pictures do, held with no padding.

Rows that differ in their first size alone make a jagged tensor. Others make a list, with the tensor
that each row would have alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hetero.adapters import ragged


def joined(parts: Sequence[Any]) -> Any:
    """One batch, from the results of its rows."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Mapping):
        return {key: joined([part[key] for part in parts]) for key in first}
    if isinstance(first, list | tuple):
        if isinstance(first, list) and not any(isinstance(item, Tensor) for item in first):
            return [*chain(*parts)]
        return tuple(map(joined, zip(*parts, strict=True)))
    if not isinstance(first, Tensor):
        return list(parts)
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(list(map(torch.atleast_1d, parts)))
    if {(len(part), part.shape[2:]) for part in parts} == {(1, first.shape[2:])}:
        lengths = torch.tensor([part.shape[1] for part in parts], device=first.device)
        return ragged.with_lengths(torch.cat([part[0] for part in parts]), lengths)
    return list(parts)


def is_uneven(value: Any) -> bool:
    if isinstance(value, list):
        is_of_rows = all(isinstance(item, Tensor) and item.shape[:1] == (1,) for item in value)
        return is_of_rows and len({item.shape for item in value}) > 1
    return ragged.is_jagged(value)


def rows_of(inputs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each as a batch of one. At least one of the inputs is uneven."""
    count = len(next(filter(is_uneven, inputs.values())))
    columns = {key: _rows_of(value, count) for key, value in inputs.items()}
    return ({key: column[row] for key, column in columns.items()} for row in range(count))


def _rows_of(value: Any, count: int) -> Sequence[Any]:
    if ragged.is_jagged(value):
        return [row[None] for row in ragged.rows_of(value)]
    if is_uneven(value):
        return value
    has_rows = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
    if has_rows and len(value) == count:
        return [value[row : row + 1] for row in range(count)]
    return [value] * count
