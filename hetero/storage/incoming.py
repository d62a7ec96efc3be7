"""Weights on their way in: their values are checked, and summed, as they are read."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Container

import torch
from torch import Tensor

from hetero.adapters.types import dtype_name
from hetero.errors import InputError
from hetero.storage.state_dicts import Piece, Source, TensorInfo, chunks
from hetero.storage.tensor_file import bytes_of


class Summed:
    """A source that takes each tensor's checksum, if it is read once and in order."""

    def __init__(self, source: Source) -> None:
        self.checksums = defaultdict[str, int](int)
        self._source = source

    def describe(self) -> dict[str, TensorInfo]:
        return self._source.describe()

    def read(self, pieces: list[Piece]) -> list[Tensor]:
        contents = self._source.read(pieces)
        for (name, *_), each in zip(pieces, contents, strict=True):
            self.checksums[name] = zlib.crc32(bytes_of(each.cpu()), self.checksums[name])
        return contents


class Finite:
    """A source that raises for a value which would be NaN or infinite among the `held` weights.

    It lets pass what the weight holds there already, and a buffer's infinities, as in a mask.
    """

    def __init__(
        self, source: Source, held: Source, buffers: Callable[[], Container[str]], origin: str
    ) -> None:
        self._source = source
        self._held = held
        self._buffers = buffers
        self._origin = origin

    def describe(self) -> dict[str, TensorInfo]:
        return self._source.describe()

    def read(self, pieces: list[Piece]) -> list[Tensor]:
        contents, infos = self._source.read(pieces), self._held.describe()
        for piece, values in zip(pieces, contents, strict=True):
            if piece[0] in infos:
                self._check(piece, values, infos[piece[0]][0])
        return contents

    def _check(self, piece: Piece, given: Tensor, dtype: torch.dtype) -> None:
        is_inexact = dtype.is_floating_point or dtype.is_complex
        loaded = _widened(given.to(dtype) if is_inexact else given)
        if loaded.sum().isfinite():
            return
        name, given, loaded = piece[0], _widened(given).cpu(), loaded.cpu()
        is_bad = ~loaded.isfinite()
        if is_inexact and name in self._buffers():
            is_bad &= ~given.isinf()
        if is_bad.any():
            held = _widened(self._held.read([piece])[0]).cpu()
            is_bad &= ~((held == loaded) | (held.isnan() & loaded.isnan()))
        for value in given[is_bad][:1]:
            fault = f"{value.item():g}"
            fault += f", which {dtype_name(dtype)} cannot hold" if value.isfinite() else ""
            raise InputError(
                f"weight '{name}' in {self._origin} has the value {fault}, so no weight was "
                "changed; load weights that are finite",
                name,
            )


def read_through(source: Source) -> None:
    for chunk in chunks(source.describe()):
        source.read(chunk)


def _widened(values: Tensor) -> Tensor:
    """torch has few operators for the narrow types."""
    return values.float() if values.is_floating_point() and values.itemsize < 4 else values
