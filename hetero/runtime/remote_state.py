"""State that lies in the workers, read and written by the caller in pieces."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from hetero.storage.state_dicts import ChunkedStateDict, Piece, TensorInfo
from hetero.worker.calls import Caller, name_of
from hetero.worker.worker import Worker


class RemoteStateDict:
    """Several workers' tensors as one dict. It reads a worker's first replica, and writes all."""

    def __init__(
        self,
        caller: Caller,
        state: Callable[[Any], ChunkedStateDict],
        workers: Sequence[Sequence[str]],
    ) -> None:
        """`state` gives a worker's share, there. Each of `workers` is its replicas' addresses."""
        self._caller = caller
        self._state = name_of(state)
        self._infos: dict[str, TensorInfo] = {}
        self.holders: dict[str, tuple[str, ...]] = {}
        firsts = [replicas[0] for replicas in workers]
        described = caller.call_each(firsts, Worker.describe_state, self._state)
        for replicas, infos in zip(workers, described, strict=True):
            self._infos |= infos
            self.holders |= dict.fromkeys(infos, tuple(replicas))

    def describe(self) -> dict[str, TensorInfo]:
        return self._infos

    def read(self, pieces: list[Piece]) -> list[Tensor]:
        asked = [
            (share, self._caller.call(replicas[0], Worker.read_state, self._state, share))
            for replicas, share in self._by_holders(pieces).items()
        ]
        contents = {
            piece: elements
            for share, answer in asked
            for piece, elements in zip(share, answer.wait(), strict=True)
        }
        return [contents[piece] for piece in pieces]

    def write(self, pieces: list[Piece], contents: list[Tensor]) -> None:
        by_piece = dict(zip(pieces, contents, strict=True))
        for replicas, share in self._by_holders(pieces).items():
            elements = [by_piece[piece] for piece in share]
            self._caller.call_each(replicas, Worker.write_state, self._state, share, elements)

    def _by_holders(self, pieces: list[Piece]) -> dict[tuple[str, ...], list[Piece]]:
        shares = defaultdict(list)
        for piece in pieces:
            shares[self.holders[piece[0]]].append(piece)
        return shares
