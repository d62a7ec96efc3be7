"""Requests that may be merged with each other, and which of them make the next batch."""

import asyncio
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from msgspec import Struct

from hetero.data.padding import MeasuredBudget, count_within
from hetero.modules.hf.answers import Piece
from hetero.pipeline.running.inference import NO_EXTRAS, Extras
from hetero.service.signatures import RequestSignature, Values

_CANDIDATES = 128  # beyond a full batch, so that a long queue does not slow the choice down


class Inference(Struct, eq=False):
    """One request. Its `answer` is done once it has ended, or its caller has left."""

    answer: "asyncio.Future[Values]"
    started: float  # by `time.monotonic()`
    inputs: Values
    signature: RequestSignature
    length: int = 0  # of its longest row, in tokens
    batch: Any = None  # the batcher's, once it runs
    extras: Extras = NO_EXTRAS
    on_piece: Callable[[Piece], None] | None = None  # for its rows, as they are generated


def hand_out(requests: list[Inference], pieces: list[Any]) -> None:
    """The pieces of a batch's rows, each to its request and by that one's numbers."""
    owners = [(request, row) for request in requests for row in range(request.signature.rows)]
    for piece in map(Piece._make, pieces):
        request, row = owners[piece.row] if requests[1:] else (requests[0], piece.row)
        if request.on_piece is not None and not request.answer.done():
            request.on_piece(piece._replace(row=row))


class RequestQueue:
    """In order of arrival. Every batch takes the oldest request, so none starves."""

    def __init__(self, max_rows: int, max_bytes: int, replicas: int) -> None:
        self.requests: list[Inference] = []
        self.rows = 0
        self.running = 0  # batches
        self._result_bytes = 0
        self._max_rows = max_rows
        self._max_bytes = max_bytes
        self._padding = MeasuredBudget()
        self._ends = deque([0.0] * replicas, replicas)  # of the latest batches

    @property
    def is_full(self) -> bool:
        """Whether more wait than one batch has room to spare for."""
        return self.rows >= self._max_rows or self._result_bytes > self._max_bytes

    def add(self, request: Inference) -> None:
        self.requests.append(request)
        self.rows += request.signature.rows
        self._result_bytes += request.signature.result_bytes

    def choose(self) -> list[Inference]:
        """The oldest request, with as many of those nearest to it in length as fit one batch."""
        nearest = self.requests[: self._max_rows + _CANDIDATES]
        length = nearest[0].length
        nearest.sort(key=lambda request: abs(request.length - length))
        chosen: list[Inference] = []
        rows = size = 0
        for request in nearest:
            rows, size = rows + request.signature.rows, size + request.signature.result_bytes
            if chosen and (rows > self._max_rows or size > self._max_bytes):
                break
            chosen.append(request)
        groups = [(request.signature.rows, request.length) for request in chosen]
        count = count_within(self._padding.tokens, groups)
        return sorted(chosen[:count], key=attrgetter("started"))

    def remove(self, requests: list[Inference]) -> None:
        leaving = set(requests)
        self.requests = [request for request in self.requests if request not in leaving]
        self.rows -= sum([request.signature.rows for request in requests])
        self._result_bytes -= sum([request.signature.result_bytes for request in requests])

    def record_run(self, padded_tokens: int, started: float, ended: float) -> None:
        """A batch's cost leaves out the time for which earlier ones kept the workers busy."""
        if padded_tokens:
            self._padding.record(padded_tokens, ended - max(started, self._ends[0]))
        self._ends.append(ended)
