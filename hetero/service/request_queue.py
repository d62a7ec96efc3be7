"""Requests that may be merged with each other, and which of them make the next batch."""

from collections import deque
from operator import attrgetter
from typing import Any

from msgspec import Struct

from hetero.runtime.runs import Ending
from hetero.service.batch_costs import BatchCosts, Size
from hetero.service.signatures import RequestSignature

_NOT_VALIDATED = RequestSignature((), 0, 0, None)
_CANDIDATES = 128  # beyond a full batch, so that a long queue does not slow the choice down


class Inference(Struct, eq=False):
    """One request. `on_end` is None once it has ended, or its caller has left."""

    on_end: Ending | None
    started: float  # by `time.monotonic()`
    inputs: Any = None
    signature: RequestSignature = _NOT_VALIDATED
    length: int = 1  # of its longest row
    batch: Any = None  # the batcher's, once it runs
    validation: Any = None  # a task, while inputs of a new shape are checked


class RequestQueue:
    """In order of arrival. Every batch takes the oldest request, so none starves."""

    def __init__(self, max_rows: int, max_bytes: int, replicas: int) -> None:
        self.requests: list[Inference] = []
        self.rows = 0
        self.running = 0  # batches
        self._result_bytes = 0
        self._max_rows = max_rows
        self._max_bytes = max_bytes
        self._costs = BatchCosts()
        self._ends = deque([0.0] * replicas, replicas)

    @property
    def is_full(self) -> bool:
        """Whether more wait than one batch has room to spare for."""
        return self.rows >= self._max_rows or self._result_bytes > self._max_bytes

    def add(self, request: Inference) -> None:
        self.requests.append(request)
        self.rows += request.signature.rows
        self._result_bytes += request.signature.result_bytes

    def choose(self) -> list[Inference]:
        """The oldest request, with as many of those nearest to it in length as it pays to merge."""
        candidates = self.requests[: self._max_rows + _CANDIDATES]
        own = candidates[0].length
        candidates.sort(key=lambda each: max(each.length / own, own / each.length))
        sizes: list[Size] = []
        rows = size = 0
        for request in candidates:
            rows, size = rows + request.signature.rows, size + request.signature.result_bytes
            if sizes and (rows > self._max_rows or size > self._max_bytes):
                break
            sizes.append(Size(request.signature.rows, request.length))
        return sorted(candidates[: self._costs.how_many(sizes)], key=attrgetter("started"))

    def remove(self, requests: list[Inference]) -> None:
        leaving = set(requests)
        self.requests = [each for each in self.requests if each not in leaving]
        self.rows -= sum([each.signature.rows for each in requests])
        self._result_bytes -= sum([each.signature.result_bytes for each in requests])

    def record_run(self, size: Size, started: float, ended: float) -> None:
        """A batch's cost leaves out the time for which earlier ones kept the workers busy."""
        self._costs.record(size, ended - max(started, self._ends[0]))
        self._ends.append(ended)
