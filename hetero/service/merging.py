"""Several requests' tensors as one batch, and each request's share of its outputs."""

from functools import partial
from itertools import chain
from typing import Any

import torch

from hetero.adapters import map_tensors, tensors_in
from hetero.wire.values import Block

Values = dict[str, Any]


class Merger:
    """For requests that hold tensors and texts. A subclass may take them in another form."""

    takes_blocks = False

    def merge(self, inputs: list[Any]) -> Values:
        if len(inputs) == 1:
            return inputs[0]
        merged: Values = {}
        for name, first in inputs[0].items():
            parts = [each[name] for each in inputs]
            merged[name] = [*chain(*parts)] if isinstance(first, list) else torch.cat(parts)
        return merged

    def split(self, outputs: Values, sizes: list[int]) -> list[Any] | None:
        """Each request's rows of every output, or None if some output does not have those rows."""
        if len(sizes) == 1:
            return [outputs]
        if not _has_rows(outputs, sum(sizes)):
            return None
        is_flat = {*map(type, outputs.values())} == {torch.Tensor}
        tensors = outputs.values() if is_flat else tensors_in(outputs)
        shares = zip(*[tensor.split_with_sizes(sizes) for tensor in tensors], strict=True)
        if is_flat:
            return [dict(zip(outputs, share, strict=True)) for share in shares]
        return [map_tensors(partial(_next_piece, iter(share)), outputs) for share in shares]


class WaryMerger(Merger):
    """For one kind of request, whose outputs' shapes the spec does not tell.

    One run cannot tell rows from a fixed length that happens to equal their number, as in
    `x.mean(0)` of a square batch. So nothing is shared out until runs of two sizes have had rows.
    """

    def __init__(self, merger: Merger) -> None:
        self.takes_blocks = merger.takes_blocks
        self._merger = merger
        self._sizes_with_rows: set[int] = set()

    def merge(self, inputs: list[Any]) -> Values:
        return self._merger.merge(inputs)

    def split(self, outputs: Values, sizes: list[int]) -> list[Any] | None:
        seen = self._sizes_with_rows
        if len(seen) < 2 and _has_rows(as_tensors(outputs), sum(sizes)):
            seen.add(sum(sizes))
        return self._merger.split(outputs, sizes) if len(seen) == 2 or len(sizes) == 1 else None


def as_tensors(values: Values) -> Values:
    return {
        name: each.as_tensor() if type(each) is Block else each for name, each in values.items()
    }


def common_rows(inputs: Values) -> int | None:
    """The number of rows, if all inputs have rows and agree on it."""
    counts = {
        len(value) if isinstance(value, list) else value.shape[0] if value.ndim else None
        for value in inputs.values()
    }
    return counts.pop() if len(counts) == 1 else None


def _next_piece(pieces: Any, whole: torch.Tensor) -> torch.Tensor:
    return next(pieces)


def _has_rows(value: Any, count: int) -> bool:
    """Anything but a tensor, such as a number, might tell one caller about another's rows."""
    if isinstance(value, torch.Tensor):
        return value.shape[:1] == (count,) and value.layout == torch.strided
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(_has_rows(each, count) for each in value)
    return False
