"""Data that is too large for memory, in a temporary file from which it can be read in any order.

It is read once, a window at a time. Each window is shuffled and stored as many thin slices. An
epoch takes all slices in a random order, so each of its windows draws on the whole of the data.
"""

from collections.abc import Iterator
from pathlib import Path

import torch

from hetero.data.batches import Batch, count_rows, take_rows
from hetero.jobs.training_data import TrainingData, regrouped
from hetero.pipeline.training import randomness
from hetero.storage.batch_files import BatchFile, BatchOnDisk

_SLICES_A_WINDOW = 256


class ShuffledFile:
    """Its order depends on the number of rows, the window, the seed and the epoch alone."""

    def __init__(self, data: TrainingData, window: int, seed: int, folder: Path) -> None:
        self._window, self._seed = window, seed
        file, size = BatchFile(folder), -(-window // _SLICES_A_WINDOW)
        self._slices: list[tuple[BatchOnDisk, int]] = []
        for number, rows in enumerate(data.runs_of(window)):
            for places in permutation(count_rows(rows), seed, -1, number).split(size):
                self._slices.append((BatchOnDisk(file, take_rows(rows, places)), len(places)))
            del rows  # before the next is read

    def windows(self, epoch: int, skipped: int) -> Iterator[Batch]:
        """Those of an epoch, but for the first few."""
        return regrouped(self._parts(epoch, skipped * self._window), self._window, "the data")

    def _parts(self, epoch: int, skipped_rows: int) -> Iterator[Batch]:
        for place in permutation(len(self._slices), self._seed, epoch).tolist():
            stored, count = self._slices[place]
            if skipped_rows < count:
                rows = stored.read()
                yield take_rows(rows, slice(skipped_rows, None)) if skipped_rows > 0 else rows
            skipped_rows -= count


def permutation(count: int, *numbers: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(randomness(*numbers)))
