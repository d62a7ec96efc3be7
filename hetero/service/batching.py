"""Dynamic batching: merge the requests that arrive while an earlier batch runs."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from hetero.adapters import map_tensors, tensors_in
from hetero.engine.runs import Ending

Values = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Form:
    """What follows from the shapes of a request's inputs, and from the outputs that it wants."""

    outputs: tuple[str, ...]
    rows: int
    result_bytes: int
    kind: Hashable | None  # requests of one kind may be merged; with None it runs alone


class Inference:
    """One request. `on_end` is None once it has ended, or its caller has left."""

    __slots__ = ("batch", "form", "inputs", "on_end", "started")
    inputs: Values
    form: Form

    def __init__(self, on_end: Ending, started: float) -> None:
        self.on_end: Ending | None = on_end
        self.started = started
        self.batch: _Batch | None = None


@dataclass(slots=True)
class _Batch:
    requests: list[Inference] = field(default_factory=list)
    rows: int = 0
    result_bytes: int = 0
    timer: asyncio.Handle | None = None
    stop: Callable[[], None] | None = None  # while it runs


Execute = Callable[[Values, Inference, int, Ending], Callable[[], None]]
"""Starts one execution, given its inputs, its oldest request and its rows. Gives what stops it."""


class Batcher:
    """A request waits only while another batch is running, and at most `max_wait` seconds.

    It works by callbacks, since a task and a future for each request cost more than a small model.
    """

    def __init__(
        self,
        execute: Execute,
        end: Callable[[Inference, Values | None, BaseException | None], None],
        max_rows: int,
        max_wait: float,
        max_bytes: int,
    ) -> None:
        self._execute = execute
        self._end = end
        self._max_rows = max_rows
        self._max_wait = max_wait
        self._max_bytes = max_bytes
        self._waiting: dict[Hashable, _Batch] = {}
        self._running = 0

    def add(self, request: Inference) -> None:
        form = request.form
        if form.kind is None:
            self._start_alone(request)
            return
        batch = self._waiting.get(form.kind)
        if batch is not None and (
            batch.rows + form.rows > self._max_rows
            or batch.result_bytes + form.result_bytes > self._max_bytes
        ):
            self._start_waiting(form.kind)
            batch = None
        if batch is None:
            batch = self._waiting[form.kind] = _Batch()
            # With no wait at all, it still takes the requests that the loop has just read.
            wait = self._max_wait if self._running else 0
            batch.timer = asyncio.get_running_loop().call_later(
                wait, self._start_waiting, form.kind
            )
        request.batch = batch
        batch.requests.append(request)
        batch.rows += form.rows
        batch.result_bytes += form.result_bytes
        if batch.rows >= self._max_rows:
            self._start_waiting(form.kind)

    def stop_if_unwanted(self, batch: _Batch) -> None:
        """Call it when the caller of one of its requests has left."""
        if batch.stop is not None and not any(request.on_end for request in batch.requests):
            batch.stop()
            self._make_way(batch)

    def _start_alone(self, request: Inference) -> None:
        request.batch = _Batch([request])
        self._start(request.batch)

    def _start_waiting(self, kind: Hashable) -> None:
        batch = self._waiting.pop(kind)
        assert batch.timer is not None
        batch.timer.cancel()
        self._start(batch)

    def _start(self, batch: _Batch) -> None:
        requests = batch.requests = [request for request in batch.requests if request.on_end]
        if not requests:
            return
        rows = sum([request.form.rows for request in requests])
        finish = partial(self._finish, batch)
        try:
            batch.stop = self._execute(_merge(requests), requests[0], rows, finish)
        except Exception as error:  # later, since no request may end before `add` returns
            asyncio.get_running_loop().call_soon(self._share_out, requests, None, error)
        else:
            self._running += batch.timer is not None

    def _make_way(self, batch: _Batch) -> None:
        batch.stop = None
        if batch.timer is not None:  # else it ran alone, and nothing waited for it
            self._running -= 1
            for kind in list(self._waiting):
                self._start_waiting(kind)

    def _finish(self, batch: _Batch, outputs: Values | None, error: BaseException | None) -> None:
        self._make_way(batch)  # first, so that workers compute while we answer
        self._share_out(batch.requests, outputs, error)

    def _share_out(
        self, requests: list[Inference], outputs: Values | None, error: BaseException | None
    ) -> None:
        if len(requests) == 1:
            self._end(requests[0], outputs, error)
        elif outputs is not None and (shares := _split(outputs, requests)) is not None:
            for request, share in zip(requests, shares, strict=True):
                self._end(request, share, None)
        else:  # one request may be at fault, or the outputs have no rows after all
            for request in requests:
                self._start_alone(request)


def common_rows(inputs: Values) -> int | None:
    """The number of rows, if all inputs have rows and agree on it."""
    counts = {
        len(value) if isinstance(value, list) else value.shape[0] if value.ndim else None
        for value in inputs.values()
    }
    return counts.pop() if len(counts) == 1 else None


def _merge(requests: list[Inference]) -> Values:
    if len(requests) == 1:
        return requests[0].inputs
    merged: Values = {}
    for name, first in requests[0].inputs.items():
        parts = [request.inputs[name] for request in requests]
        is_text = isinstance(first, list)
        merged[name] = [text for part in parts for text in part] if is_text else torch.cat(parts)
    return merged


def _split(outputs: Values, requests: list[Inference]) -> list[Values] | None:
    """Each request's rows of every output, or None if some output does not have those rows."""
    sizes = [request.form.rows for request in requests]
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


def _next_piece(pieces: Any, whole: torch.Tensor) -> torch.Tensor:
    return next(pieces)


def _holds_only_tensors(value: Any) -> bool:
    """Anything else, such as a number or a text, might tell one caller about another's rows."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_holds_only_tensors, value))
    return isinstance(value, torch.Tensor)
