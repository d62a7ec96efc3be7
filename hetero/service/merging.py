"""Several requests' tensors as one batch, and each request's share of its outputs."""

from functools import partial
from itertools import chain
from typing import Any

import torch

from hetero.adapters import map_tensors, tensors_in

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
        is_flat = {*map(type, outputs.values())} == {torch.Tensor}
        if not (is_flat or _holds_only_tensors(outputs)):
            return None
        tensors, total = outputs.values() if is_flat else tensors_in(outputs), (sum(sizes),)
        for tensor in tensors:
            if tensor.shape[:1] != total or tensor.layout != torch.strided:
                return None
        shares = zip(*[tensor.split_with_sizes(sizes) for tensor in tensors], strict=True)
        if is_flat:
            return [dict(zip(outputs, share, strict=True)) for share in shares]
        return [map_tensors(partial(_next_piece, iter(share)), outputs) for share in shares]


def common_rows(inputs: Values) -> int | None:
    """The number of rows, if all inputs have rows and agree on it."""
    counts = {
        len(value) if isinstance(value, list) else value.shape[0] if value.ndim else None
        for value in inputs.values()
    }
    return counts.pop() if len(counts) == 1 else None


def _next_piece(pieces: Any, whole: torch.Tensor) -> torch.Tensor:
    return next(pieces)


def _holds_only_tensors(value: Any) -> bool:
    """Anything else, such as a number or a text, might tell one caller about another's rows."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_holds_only_tensors, value))
    return isinstance(value, torch.Tensor)
