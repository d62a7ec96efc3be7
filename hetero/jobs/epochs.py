"""Passes over a data set. Which rows a step sees depends on the seed and its position alone."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from hetero.adapters import ragged
from hetero.data.batches import count_rows, take_rows
from hetero.data.reading.read_ahead import read_ahead
from hetero.errors import CheckpointError, InputError
from hetero.jobs.shuffled_file import ShuffledFile
from hetero.jobs.training_data import TrainingData
from hetero.pipeline.training.step import randomness
from hetero.storage.tensor_file import bytes_of


class Order(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that decides the rows of each batch. A position means nothing under another order."""

    rows: int
    data_digest: str
    batch_size: int
    drop_last: bool
    seed: int
    window: int = 0  # the rows that are in memory together, if not all


class Position(msgspec.Struct, frozen=True):
    """How many epochs are complete, and how many batches of the next."""

    order: Order
    epoch: int = 0
    batch: int = 0


_Window = tuple[Mapping[str, Any], int, Position]
"""Rows, the seed that shuffles them, and the position of their first batch."""
_WINDOWS_IN_MEMORY = 4  # one in use, the next in pieces and joined, and room to spare


class Epochs:
    """Over data that is held in memory, which each epoch shuffles whole."""

    def __init__(
        self, data: Mapping[str, Any], batch_size: int, drop_last: bool, seed: int
    ) -> None:
        self._data = data
        self._follow(Order(count_rows(data), _digest_of(data), batch_size, drop_last, seed))

    def _follow(self, order: Order) -> None:
        self.order = order
        full, rest = divmod(order.rows, order.batch_size)
        self.batches_per_epoch = full + bool(rest and not order.drop_last)
        if self.batches_per_epoch == 0:
            raise InputError(
                f"the data has {order.rows} rows, so --drop-last leaves no batch of "
                f"{order.batch_size}; use a smaller --batch-size"
            )

    def resume(self, saved: Mapping[str, Any], folder: Path) -> Position:
        """A checkpoint that was saved with no position starts at the first epoch."""
        if not saved:
            return Position(self.order)
        fix = f"start a new folder from its weights, with --weights {folder}/weights.safetensors"
        try:
            position = msgspec.convert(saved, Position)
        except msgspec.ValidationError:
            raise CheckpointError(
                f"the checkpoint in {folder} holds another program's position in the data; {fix}"
            ) from None
        if position.order != self.order:
            raise CheckpointError(
                f"the checkpoint in {folder} was trained {_contrast(position.order, self.order)}; "
                f"resume with the same, or {fix}"
            )
        return position

    def batches_before(self, position: Position) -> int:
        return position.epoch * self.batches_per_epoch + position.batch

    def batches(self, start: Position, epochs: int) -> Iterator[tuple[dict[str, Any], Position]]:
        """Each batch from `start` to the end of epoch `epochs`, with the position after it."""
        return read_ahead(self._batches(start, epochs))

    def _batches(self, start: Position, epochs: int) -> Iterator[tuple[dict[str, Any], Position]]:
        size = self.order.batch_size
        for data, seed, first in self._windows(start, epochs):
            count = count_rows(data)
            shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
            for index, rows in enumerate(shuffled.split(min(size, count))):
                epoch, number = first.epoch, first.batch + index
                is_done = (epoch, number) < (start.epoch, start.batch)
                if number < self.batches_per_epoch and not is_done:
                    ended, done = divmod(number + 1, self.batches_per_epoch)
                    yield take_rows(data, rows), Position(self.order, epoch + ended, done)

    def _windows(self, start: Position, epochs: int) -> Iterator[_Window]:
        for epoch in range(start.epoch, epochs):
            yield self._data, randomness(self.order.seed, epoch), Position(self.order, epoch)


class StreamedEpochs(Epochs):
    """Over data that waits in a file in `folder`, and is in memory a window at a time."""

    def __init__(self, data: TrainingData, order: Order, folder: Path) -> None:
        self._source = data
        self._folder = folder
        self._follow(order)

    def _windows(self, start: Position, epochs: int) -> Iterator[_Window]:
        return read_ahead(self._read(start, epochs))

    def _read(self, start: Position, epochs: int) -> Iterator[_Window]:
        order = self.order
        if start.epoch >= epochs:
            return
        batches = order.window // order.batch_size
        file = ShuffledFile(self._source, order.window, order.seed, self._folder)
        for epoch in range(start.epoch, epochs):
            first = start.batch // batches if epoch == start.epoch else 0
            for number, rows in enumerate(file.windows(epoch, first), first):
                position = Position(order, epoch, number * batches)
                yield rows, randomness(order.seed, epoch, number), position


def open_epochs(
    read: Callable[[float], TrainingData],
    most_bytes: int,
    saved: Mapping[str, Any],
    batch_size: int,
    drop_last: bool,
    seed: int,
    folder: Path,
) -> Epochs:
    """`read` takes the memory that the data may have. A `saved` position keeps its own window."""
    order = saved.get("order")
    window = order.get("window", 0) if isinstance(order, dict) else None
    data = read(most_bytes if window is None else 0 if window else math.inf)
    if data.whole is not None:
        return Epochs(data.whole, batch_size, drop_last, seed)
    if not window or window % batch_size:
        count = math.ceil(data.bytes * _WINDOWS_IN_MEMORY / most_bytes)
        window = math.ceil(data.rows / count / batch_size) * batch_size
    order = Order(data.rows, data.digest, batch_size, drop_last, seed, window)
    return StreamedEpochs(data, order, folder)


def _digest_of(data: Mapping[str, Any]) -> str:
    """Of the values and not of their file, which may be saved again in another format."""
    digest = hashlib.sha256()
    for _, value in sorted(data.items()):
        for part in ragged.parts_of(value) if ragged.is_jagged(value) else [value]:
            digest.update(bytes_of(part) if isinstance(part, Tensor) else msgspec.json.encode(part))
    return digest.hexdigest()


def _contrast(saved: Order, given: Order) -> str:
    if saved.rows != given.rows:
        return f"on data of {saved.rows} rows, not {given.rows}"
    if saved.data_digest != given.data_digest:
        return "on other data of as many rows"
    if saved.batch_size != given.batch_size:
        return f"with --batch-size {saved.batch_size}, not {given.batch_size}"
    if saved.seed != given.seed:
        return f"with seed {saved.seed}, not {given.seed}"
    return "with --drop-last" if saved.drop_last else "without --drop-last"
