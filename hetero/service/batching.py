"""Dynamic batching: merge the requests that arrive while an earlier batch runs."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from hetero.adapters import map_tensors
from hetero.errors import HeteroError

Values = dict[str, Any]
Submit = Callable[[Values, tuple[str, ...], int], "asyncio.Future[Values]"]
"""Starts one execution, given its inputs, the outputs wanted and the number of rows."""


@dataclass(slots=True)
class _Request:
    inputs: Values
    rows: int
    answer: "asyncio.Future[Values | None]"


@dataclass(slots=True)
class _Batch:
    outputs: tuple[str, ...]
    timer: asyncio.TimerHandle | None = None
    requests: list[_Request] = field(default_factory=list)
    rows: int = 0
    result_bytes: int = 0
    execution: "asyncio.Future[Values] | None" = None


class Batcher:
    """A request waits only while another batch is running, and at most `max_wait` seconds."""

    def __init__(self, submit: Submit, max_rows: int, max_wait: float, max_bytes: int) -> None:
        self._submit = submit
        self._max_rows = max_rows
        self._max_wait = max_wait
        self._max_bytes = max_bytes
        self._waiting: dict[Hashable, _Batch] = {}
        self._running = 0

    async def infer(
        self, inputs: Values, outputs: tuple[str, ...], rows: int, result_bytes: int
    ) -> Values | None:
        """This request's own outputs, or None if it has to be computed alone after all."""
        loop = asyncio.get_running_loop()
        kind = (outputs, *[getattr(value, "shape", ())[1:] for value in inputs.values()])
        batch = self._waiting.get(kind)
        if batch is not None and (
            batch.rows + rows > self._max_rows
            or batch.result_bytes + result_bytes > self._max_bytes
        ):
            self._start(kind)
            batch = None
        if batch is None:
            batch = self._waiting[kind] = _Batch(outputs)
        answer: asyncio.Future[Values | None] = loop.create_future()
        batch.requests.append(_Request(inputs, rows, answer))
        batch.rows += rows
        batch.result_bytes += result_bytes
        if not self._running or batch.rows >= self._max_rows:
            self._start(kind)
        elif batch.timer is None:
            batch.timer = loop.call_later(self._max_wait, self._start, kind)
        try:
            return await answer
        except asyncio.CancelledError:
            if batch.execution and all(request.answer.done() for request in batch.requests):
                batch.execution.cancel()
            raise

    def _start(self, kind: Hashable) -> None:
        batch = self._waiting.pop(kind)
        if batch.timer is not None:
            batch.timer.cancel()
        requests = [request for request in batch.requests if not request.answer.done()]
        if not requests:
            return
        rows = sum(request.rows for request in requests)
        try:
            batch.execution = self._submit(_merge(requests), batch.outputs, rows)
        except HeteroError as error:
            _fail(requests, error)
            return
        self._running += 1
        batch.execution.add_done_callback(partial(self._finish, requests))

    def _finish(self, requests: list[_Request], execution: "asyncio.Future[Values]") -> None:
        self._running -= 1
        for kind in list(self._waiting):  # first, so that workers compute while we answer
            self._start(kind)
        if execution.cancelled():
            return
        if (error := execution.exception()) is not None:
            _fail(requests, error)
        else:
            _answer(requests, _split(execution.result(), requests))


def common_rows(inputs: Values) -> int | None:
    """The number of rows, if all inputs have rows and agree on it."""
    counts = {
        len(value) if isinstance(value, list) else value.shape[0] if value.ndim else None
        for value in inputs.values()
    }
    return counts.pop() if len(counts) == 1 else None


def _merge(requests: list[_Request]) -> Values:
    if len(requests) == 1:
        return requests[0].inputs
    merged: Values = {}
    for name, first in requests[0].inputs.items():
        parts = [request.inputs[name] for request in requests]
        is_text = isinstance(first, list)
        merged[name] = [text for part in parts for text in part] if is_text else torch.cat(parts)
    return merged


def _split(outputs: Values, requests: list[_Request]) -> list[Values] | None:
    """Each request's rows of every output, or None if some output does not have those rows."""
    if len(requests) == 1:
        return [outputs]
    sizes = [request.rows for request in requests]
    tensors: list[torch.Tensor] = []
    map_tensors(tensors.append, outputs, strict=False)
    total = (sum(sizes),)
    if not _holds_only_tensors(outputs) or any(
        tensor.shape[:1] != total or tensor.layout != torch.strided for tensor in tensors
    ):
        return None
    shares = zip(*[tensor.split_with_sizes(sizes) for tensor in tensors], strict=True)
    if all(isinstance(value, torch.Tensor) for value in outputs.values()):
        return [dict(zip(outputs, share, strict=True)) for share in shares]
    return [map_tensors(partial(_next_piece, iter(share)), outputs) for share in shares]


def _next_piece(pieces: Any, whole: torch.Tensor) -> torch.Tensor:
    return next(pieces)


def _holds_only_tensors(value: Any) -> bool:
    """Anything else, such as a number or a text, might tell one caller about another's rows."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_holds_only_tensors, value))
    return isinstance(value, torch.Tensor)


def _answer(requests: list[_Request], results: list[Values] | None) -> None:
    for index, request in enumerate(requests):
        if not request.answer.done():
            request.answer.set_result(results[index] if results else None)


def _fail(requests: list[_Request], error: BaseException) -> None:
    """The error may be one request's fault, so each of several tries again alone."""
    if len(requests) > 1:
        _answer(requests, None)
    elif not requests[0].answer.done():
        requests[0].answer.set_exception(error)
