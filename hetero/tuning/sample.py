"""The first rows of the user's data, cut into batches as a job would cut them."""

from collections.abc import Iterable, Iterator

import torch

from hetero.data import TableOptions, read_data
from hetero.data.batches import Batch, has_rows, size_in_bytes, take_rows
from hetero.data.padding import guess_lengths
from hetero.data.reading.dataset import Dataset
from hetero.data.reading.pieces import Limits, Reading, with_any_rows
from hetero.data.reading.whole import joined
from hetero.data.stores import Location
from hetero.errors import InputError
from hetero.spec import PipelineSpec

_READ = Limits(4096, 16 << 20)
_MOST_ROWS, _MOST_BYTES = 8192, 128 << 20  # once rows are repeated


class Sample:
    """`fixed_size` is the only batch size, where the spec declares its inputs' rows."""

    def __init__(
        self, spec: PipelineSpec, references: Iterable[str], path: Location, table: TableOptions
    ) -> None:
        needed = spec.needed(references)
        inputs = {name: declared for name, declared in spec.inputs.items() if name in needed}
        shapes = [declared.shape for declared in inputs.values() if declared.shape != []]
        firsts = {shape[0] if shape else -1 for shape in shapes}
        self._is_whole = firsts not in ({-1}, {1})
        if self._is_whole:
            self._rows = read_data(path, spec, needed, table)
        else:
            dataset = Dataset(path, Reading(with_any_rows(inputs), (), table, _READ))
            if not (parts := list(_first_parts(dataset))):
                raise InputError(f"{path}: there are no rows; add the data")
            self._rows = joined(parts, path)
        self._count = _count_rows(self._rows)
        self.fixed_size = self._count if self._is_whole else 1 if firsts == {1} else None
        fitting = _MOST_BYTES * self._count // max(size_in_bytes(self._rows), 1)
        self.most_rows = self._count if self._is_whole else max(min(fitting, _MOST_ROWS), 1)

    def batches(self, size: int, rows: int) -> list[Batch]:
        """So many rows, evenly spaced or repeated, the longest first. No size changes the order."""
        if self._is_whole:
            return [self._rows]
        numbers = torch.arange(rows)
        numbers = numbers % self._count if rows > self._count else numbers * self._count // rows
        if lengths := guess_lengths(take_rows(self._rows, numbers)):
            numbers = numbers[torch.tensor(lengths).argsort(descending=True, stable=True)]
        return [take_rows(self._rows, part) for part in numbers.split(size)]


def _first_parts(dataset: Dataset) -> Iterator[Batch]:
    rows = size = 0
    for piece in dataset.pieces():
        for _, part in piece.in_parts():
            yield part
            rows, size = rows + _count_rows(part), size + size_in_bytes(part)
            if rows >= _READ.rows or size >= _READ.bytes:
                return


def _count_rows(batch: Batch) -> int:
    return next((len(value) for value in batch.values() if has_rows(value)), 1) or 1
