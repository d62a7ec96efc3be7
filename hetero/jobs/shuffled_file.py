"""Data that is too large for memory, in a temporary file from which it can be read in any order.

It is read once, a window at a time. Each window is shuffled and stored as many thin slices. An
epoch deals the slices out at random, but evenly, so each of its windows has its share of every
part of the data.
"""

from collections.abc import Iterator
from pathlib import Path

import torch

from hetero.data.batches import Batch, count_rows, take_rows
from hetero.jobs.training_data import TrainingData, regrouped
from hetero.pipeline.training.step import randomness
from hetero.storage.batch_files import BatchFile, BatchOnDisk

_SLICES_A_WINDOW = 128


class ShuffledFile:
    """Its order depends on the number of rows, the window, the seed and the epoch alone."""

    def __init__(self, data: TrainingData, window: int, seed: int, folder: Path) -> None:
        self._window, self._seed = window, seed
        file, size = BatchFile(folder), -(-window // _SLICES_A_WINDOW)
        self._slices: list[tuple[BatchOnDisk, int]] = []
        self._counts: list[int] = []  # of the slices of each window
        for number, rows in enumerate(data.runs_of(window)):
            places = torch.randperm(count_rows(rows), generator=seeded(seed, -1, number))
            slices = places.split(size)
            self._slices += [(BatchOnDisk(file, take_rows(rows, e)), len(e)) for e in slices]
            self._counts.append(len(slices))
            del rows  # before the next is read

    def windows(self, epoch: int, skipped: int) -> Iterator[Batch]:
        """Those of an epoch, but for the first few."""
        return regrouped(self._parts(epoch, skipped * self._window), self._window, "the data")

    def _parts(self, epoch: int, skipped_rows: int) -> Iterator[Batch]:
        chance = seeded(self._seed, epoch)
        times = [
            (torch.randperm(count, generator=chance) + torch.rand(count, generator=chance)) / count
            for count in self._counts
        ]
        for place in torch.cat(times).argsort(stable=True).tolist():
            stored, count = self._slices[place]
            if skipped_rows < count:
                rows = stored.read()
                yield take_rows(rows, slice(skipped_rows, None)) if skipped_rows > 0 else rows
            skipped_rows -= count


def seeded(*numbers: int) -> torch.Generator:
    return torch.Generator().manual_seed(randomness(*numbers))
