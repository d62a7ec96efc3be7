"""Named tensors, wherever they lie, copied in pieces so that the caller never holds a large one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Protocol

from torch import Tensor

from hetero.actors.crew import Crew
from hetero.actors.weights import Piece, Shelf, TensorInfo
from hetero.errors import InputError, did_you_mean

_LOAD_BYTES = (8 << 20) - (64 << 10)  # with its header, a load fits an 8 MiB shared buffer
_LOAD_PIECES = 256


class Source(Protocol):
    """A `Shelf` in this process, a `RemoteShelf` or a `TensorFile`."""

    def describe(self) -> dict[str, TensorInfo]: ...

    def read(self, pieces: list[Piece]) -> list[Tensor]: ...


class RemoteShelf:
    """The shelves of several workers as one. It reads a worker's first replica, and writes all."""

    def __init__(self, crew: Crew, path: str, groups: Sequence[Sequence[str]]) -> None:
        """`path` leads from a worker to its shelf; a group is the addresses of one worker."""
        self._crew = crew
        self._path = path
        self._infos: dict[str, TensorInfo] = {}
        self._holders: dict[str, tuple[str, ...]] = {}
        described = crew.call_each([group[0] for group in groups], f"{path}.describe")
        for group, infos in zip(groups, described, strict=True):
            self._infos |= infos
            self._holders |= dict.fromkeys(infos, tuple(group))

    def describe(self) -> dict[str, TensorInfo]:
        return self._infos

    def read(self, pieces: list[Piece]) -> list[Tensor]:
        asked = [
            (share, self._crew.call(group[0], f"{self._path}.read", share))
            for group, share in self._by_holders(pieces).items()
        ]
        contents = {
            piece: elements
            for share, answer in asked
            for piece, elements in zip(share, answer.result(), strict=True)
        }
        return [contents[piece] for piece in pieces]

    def write(self, pieces: list[Piece], contents: list[Tensor]) -> None:
        by_piece = dict(zip(pieces, contents, strict=True))
        for group, share in self._by_holders(pieces).items():
            elements = [by_piece[piece] for piece in share]
            self._crew.call_each(group, f"{self._path}.write", share, elements)

    def _by_holders(self, pieces: list[Piece]) -> dict[tuple[str, ...], list[Piece]]:
        shares = defaultdict(list)
        for piece in pieces:
            shares[self._holders[piece[0]]].append(piece)
        return shares


def loads(infos: Mapping[str, TensorInfo]) -> Iterator[list[Piece]]:
    """Every element of every tensor, in order, a few megabytes at a time."""
    load: list[Piece] = []
    room = _LOAD_BYTES
    for name, (dtype, shape) in infos.items():
        start, count = 0, prod(shape)
        while start < count:
            if room < dtype.itemsize or len(load) == _LOAD_PIECES:
                yield load
                load, room = [], _LOAD_BYTES
            stop = min(count, start + room // dtype.itemsize)
            load.append((name, start, stop))
            room -= (stop - start) * dtype.itemsize
            start = stop
    if load:
        yield load


def copy(source: Source, target: Shelf | RemoteShelf) -> None:
    """Copy the tensors that both have."""
    wanted = target.describe()
    for load in loads({name: info for name, info in source.describe().items() if name in wanted}):
        target.write(load, source.read(load))


def fetch(source: Source) -> dict[str, Tensor]:
    shelf = Shelf.empty(source.describe())
    copy(source, shelf)
    return dict(shelf.tensors)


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
