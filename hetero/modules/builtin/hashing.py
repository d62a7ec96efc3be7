"""`Hash`: ids for strings and integers, with no vocabulary."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from hetero.adapters import ragged
from hetero.errors import SpecError


class Hash(nn.Module):
    """XXH3-64 of a text's UTF-8, modulo `buckets`. An integer counts as its decimal text.

    Stored tables are indexed by these ids, so the function must never change.
    """

    def __init__(self, buckets: int) -> None:
        super().__init__()
        if type(buckets) is not int or not 0 < buckets < 2**63:
            raise SpecError(f"Hash's 'buckets' takes a whole number from 1 up, not {buckets!r:.60}")
        self.buckets = buckets
        self._device = torch.device("cpu")

    def extra_repr(self) -> str:
        return f"buckets={self.buckets}"

    def forward(self, input: Any) -> Tensor:
        """A tensor keeps its shape, jagged or not. Lists of lists give a jagged one."""
        if ragged.is_jagged(input):
            values, offsets = ragged.parts_of(input)
            return ragged.jagged(self.forward(values), offsets)
        if isinstance(input, Tensor):
            if input.is_floating_point() or input.is_complex():
                raise TypeError("it takes strings or integers; declare the input as one of those")
            if input.is_meta:
                return input.new_empty(input.shape, dtype=torch.int64)
            integers = input.long() if input.dtype is torch.bool else input
            distinct, places = np.unique(integers.numpy(force=True).ravel(), return_inverse=True)
            digests = _digests(map(str, distinct.tolist()))[places]
            return self._ids(digests).view(input.shape)
        if input and isinstance(input[0], list):
            lengths = torch.from_numpy(np.fromiter(map(len, input), np.int64)).to(self._device)
            return ragged.with_lengths(self._ids(_digests(chain.from_iterable(input))), lengths)
        return self._ids(_digests(input))

    def _ids(self, digests: np.ndarray) -> Tensor:
        return torch.from_numpy((digests % self.buckets).astype(np.int64)).to(self._device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """It has no weight that would tell it where it is."""
        self._device = fn(torch.empty(0, device=self._device)).device
        return self


def _digests(texts: Iterable[Any]) -> np.ndarray:
    """Its loops run in C."""
    items = list(texts)
    is_text = bool(items) and isinstance(items[0], str)
    return np.fromiter(
        map(xxh3_64_intdigest, map(str.encode, items) if is_text else items), np.uint64
    )
