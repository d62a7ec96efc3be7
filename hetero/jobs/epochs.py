"""Passes over a data set. Which rows a step sees depends on the seed and its position alone."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from hetero.data.batches import count_rows, take_rows
from hetero.errors import CheckpointError, InputError
from hetero.pipeline.training import randomness
from hetero.storage.tensor_file import bytes_of


class Order(msgspec.Struct, frozen=True):
    """All that decides the rows of each batch. A position means nothing under another order."""

    rows: int
    data_digest: str
    batch_size: int
    drop_last: bool
    seed: int


class Position(msgspec.Struct, frozen=True):
    """How many epochs are complete, and how many batches of the next."""

    order: Order
    epoch: int = 0
    batch: int = 0


class Epochs:
    def __init__(
        self, data: Mapping[str, Any], batch_size: int, drop_last: bool, seed: int
    ) -> None:
        rows = count_rows(data)
        self._data = data
        self.order = Order(rows, _digest_of(data), batch_size, drop_last, seed)
        self.batches_per_epoch = rows // batch_size + bool(rows % batch_size and not drop_last)
        if self.batches_per_epoch == 0:
            raise InputError(
                f"the data has {rows} rows, so --drop-last leaves no batch of {batch_size}; "
                "use a smaller --batch-size"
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
        size = self.order.batch_size
        for epoch in range(start.epoch, epochs):
            generator = torch.Generator().manual_seed(randomness(self.order.seed, epoch))
            shuffled = torch.randperm(self.order.rows, generator=generator)
            for number in range(start.batch if epoch == start.epoch else 0, self.batches_per_epoch):
                rows = shuffled[number * size : (number + 1) * size]
                ended, done = divmod(number + 1, self.batches_per_epoch)
                yield take_rows(self._data, rows), Position(self.order, epoch + ended, done)


def _digest_of(data: Mapping[str, Any]) -> str:
    """Of the values and not of their file, which may be saved again in another format."""
    digest = hashlib.sha256()
    for _, value in sorted(data.items()):
        if isinstance(value, Tensor):
            digest.update(bytes_of(value))
        else:
            digest.update(msgspec.json.encode(value))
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
