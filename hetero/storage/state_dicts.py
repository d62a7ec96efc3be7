"""Named tensors, wherever they lie, copied in pieces so that the caller never holds a large one."""

from collections.abc import Container, Iterator, Mapping
from math import prod
from typing import Protocol

import torch
from torch import Tensor

from hetero.errors import InputError, did_you_mean
from hetero.modules.int8.weights import Int8Weight

TensorInfo = tuple[torch.dtype, tuple[int, ...]]
Piece = tuple[str, int, int]
"""A tensor's name, and a range of its elements in row-major order."""

_CHUNK_BYTES = (8 << 20) - (64 << 10)  # with its header, a chunk fits an 8 MiB shared buffer
_CHUNK_PIECES = 256


class Source(Protocol):
    """A `ChunkedStateDict` in this process, a `RemoteStateDict` or a `TensorFile`."""

    def describe(self) -> dict[str, TensorInfo]: ...

    def read(self, pieces: list[Piece]) -> list[Tensor]: ...


class Target(Protocol):
    def describe(self) -> dict[str, TensorInfo]: ...

    def write(self, pieces: list[Piece], contents: list[Tensor]) -> None: ...


class ChunkedStateDict:
    """Named tensors that a caller reads and writes piece by piece, never holding one whole."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors

    def describe(self) -> dict[str, TensorInfo]:
        return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in self.tensors.items()}

    def read(self, pieces: list[Piece]) -> list[Tensor]:
        return [_read(self.tensors[name], start, stop) for name, start, stop in pieces]

    def write(self, pieces: list[Piece], contents: list[Tensor]) -> None:
        for (name, start, stop), elements in zip(pieces, contents, strict=True):
            tensor = self.tensors[name]
            if isinstance(tensor, Int8Weight):
                tensor.write(start, stop, elements)
                continue
            rows, within = _rows_with(tensor, start, stop)
            flat = rows.reshape(-1)
            flat[within] = elements
            if not rows.is_contiguous():
                rows.copy_(flat.view(rows.shape))

    @classmethod
    def empty(cls, infos: Mapping[str, TensorInfo]) -> "ChunkedStateDict":
        return cls(
            {name: torch.empty(shape, dtype=dtype) for name, (dtype, shape) in infos.items()}
        )


def _read(tensor: Tensor, start: int, stop: int) -> Tensor:
    if isinstance(tensor, Int8Weight):
        return tensor.read(start, stop)
    rows, within = _rows_with(tensor.detach(), start, stop)
    return rows.reshape(-1)[within]


def _rows_with(tensor: Tensor, start: int, stop: int) -> tuple[Tensor, slice]:
    """To flatten a tensor that is not contiguous copies it, so only a piece's own rows are."""
    if tensor.is_contiguous():
        return tensor, slice(start, stop)
    width = prod(tensor.shape[1:])
    first = start // width
    return tensor[first : -(-stop // width)], slice(start - first * width, stop - first * width)


class Without:
    """A source, less some of its tensors."""

    def __init__(self, source: Source, left_out: Container[str]) -> None:
        self._source = source
        self._infos = {
            name: info for name, info in source.describe().items() if name not in left_out
        }

    def describe(self) -> dict[str, TensorInfo]:
        return self._infos

    def read(self, pieces: list[Piece]) -> list[Tensor]:
        return self._source.read(pieces)


class Joined:
    """A source, and some further tensors."""

    def __init__(self, source: Source, further: Mapping[str, Tensor]) -> None:
        self._source = source
        self._further = ChunkedStateDict(further)

    def describe(self) -> dict[str, TensorInfo]:
        return self._source.describe() | self._further.describe()

    def read(self, pieces: list[Piece]) -> list[Tensor]:
        further = self._further.tensors
        others = iter(self._source.read([piece for piece in pieces if piece[0] not in further]))
        own = iter(self._further.read([piece for piece in pieces if piece[0] in further]))
        return [next(own if name in further else others) for name, _, _ in pieces]


def chunks(infos: Mapping[str, TensorInfo]) -> Iterator[list[Piece]]:
    """Every element of every tensor, in order, a few megabytes at a time."""
    chunk: list[Piece] = []
    room = _CHUNK_BYTES
    for name, (dtype, shape) in infos.items():
        start, count = 0, prod(shape)
        while start < count:
            if room < dtype.itemsize or len(chunk) == _CHUNK_PIECES:
                yield chunk
                chunk, room = [], _CHUNK_BYTES
            stop = min(count, start + room // dtype.itemsize)
            chunk.append((name, start, stop))
            room -= (stop - start) * dtype.itemsize
            start = stop
    if chunk:
        yield chunk


def copy(source: Source, target: Target) -> None:
    """Copy the tensors that both have."""
    wanted = target.describe()
    for chunk in chunks({name: info for name, info in source.describe().items() if name in wanted}):
        target.write(chunk, source.read(chunk))


def fetch(source: Source) -> dict[str, Tensor]:
    fetched = ChunkedStateDict.empty(source.describe())
    copy(source, fetched)
    return dict(fetched.tensors)


def check_fit(
    given: Mapping[str, TensorInfo], held: Mapping[str, TensorInfo], origin: str, strict: bool
) -> None:
    """Raise unless the weights from `origin` can replace those held."""
    for name, (_, shape) in given.items():
        if name in held and shape != held[name][1]:
            raise InputError(
                f"weight '{name}' has shape {list(shape)} in {origin}, but the model needs "
                f"{list(held[name][1])}",
                field=name,
            )
        if strict and name not in held:
            hint = did_you_mean(name, held)
            raise InputError(f"{origin} has a weight '{name}' that the model lacks{hint}", name)
    missing = [name for name in held if name not in given]
    if strict and missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(f"{origin} lacks the weight '{missing[0]}'{more}", field=missing[0])
