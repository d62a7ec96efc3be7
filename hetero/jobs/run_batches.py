"""Takes a dataset's rows through a pipeline, in batches of like size, and isolates bad ones."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from hetero.data.batches import Batch, join_rows, shape_of, split_rows, take_rows
from hetero.data.reading.dataset import Dataset
from hetero.data.reading.pieces import Limits, Piece
from hetero.data.reading.read_ahead import read_ahead
from hetero.errors import InputError, ModuleError, SpecError, UserError
from hetero.jobs.lengths import cut_by_length
from hetero.pipeline.pipeline import Pipeline
from hetero.pipeline.rows import Verdict
from hetero.worker.threads.choosing import counted_as_load

_WINDOW_ROWS, _WINDOW_BATCHES = 4096, 8  # at least
_WINDOW_BYTES = 16 << 20
_TRIAL_ROWS = 4  # at least; a trial vouches for four times its own


def window_for(batch_size: int) -> Limits:
    """The rows that are read at once, and among which like ones are put together."""
    return Limits(max(-(-_WINDOW_ROWS // batch_size), _WINDOW_BATCHES) * batch_size, _WINDOW_BYTES)


class Computed(NamedTuple):
    """Rows by their numbers in the whole data, from 0, and the outputs for them."""

    numbers: np.ndarray
    outputs: Batch


class BadRow(NamedTuple):
    number: int
    error: UserError


class _Rows(NamedTuple):
    """Of one piece."""

    numbers: np.ndarray
    place: Callable[[int], str]  # of a row, by its number
    inputs: Batch

    def take(self, rows: slice | torch.Tensor) -> "_Rows":
        numbers = self.numbers[rows if isinstance(rows, slice) else rows.numpy()]
        return _Rows(numbers, self.place, take_rows(self.inputs, rows))

    def halves(self) -> list["_Rows"]:
        middle = len(self.numbers) // 2
        return [self.take(slice(middle)), self.take(slice(middle, None))]


AlreadyDone = Callable[[range], np.ndarray]
"""For each of these rows, whether it need not be computed."""
AfterReading = Callable[[Piece, range, int], None]
"""Takes some rows of a piece, and the number of the piece's first row. It may raise."""


class BatchRunner:
    def __init__(self, pipeline: Pipeline, batch_size: int) -> None:
        self._pipeline = pipeline
        self._batch_size = batch_size
        self._wanted = tuple(pipeline.spec.outputs)
        self._verdicts: dict[Hashable, Verdict] = {}

    def run(
        self,
        dataset: Dataset,
        done: AlreadyDone = lambda rows: np.zeros(len(rows), bool),
        after_reading: AfterReading = lambda *_: None,
    ) -> Iterator[Computed | BadRow]:
        """Each row once, in no particular order. A row's outputs are those it would get alone."""
        sent: deque[_Rows] = deque()
        unreadable: deque[BadRow] = deque()

        def batches() -> Iterator[Batch]:
            for window in self._windows(dataset, done, after_reading, unreadable.append):
                for rows in self._batches_of(window):
                    sent.append(rows)
                    yield rows.inputs

        for result in counted_as_load(self._map(batches())):
            while unreadable:
                yield unreadable.popleft()
            yield from self._settled(sent.popleft(), result)
        yield from unreadable

    def _windows(
        self,
        dataset: Dataset,
        done: AlreadyDone,
        after_reading: AfterReading,
        report: Callable[[BadRow], None],
    ) -> Iterator[_Rows]:
        first = 0
        for piece in read_ahead(dataset.pieces()):
            is_done = done(range(first, first + piece.count))
            for start, stop in self._ranges_of(piece, is_done):
                found = list(_readable(piece, start, stop, first, report))
                after_reading(piece, range(start, stop), first)
                for parts in _by_shape(found):
                    window = _joined(parts)
                    wanted = torch.from_numpy(np.flatnonzero(~is_done[window.numbers - first]))
                    if len(wanted):
                        yield window if len(wanted) == len(window.numbers) else window.take(wanted)
            first += piece.count

    def _ranges_of(self, piece: Piece, is_done: np.ndarray) -> Iterator[tuple[int, int]]:
        """So that the files which rows name fit a window too. Finished ranges are not read."""
        bounds, size = [0], 0
        for row in range(piece.count) if piece.files else ():
            if size >= _WINDOW_BYTES and (row - bounds[-1]) % self._batch_size == 0:
                bounds, size = [*bounds, row], 0
            size += sum(size for size, _ in piece.file_stamps(row))
        for start, stop in pairwise([*bounds, piece.count]):
            if not is_done[start:stop].all():
                yield start, stop

    def _batches_of(self, window: _Rows) -> Iterator[_Rows]:
        for chosen in cut_by_length(self._pipeline, window.inputs, self._batch_size):
            rows = window.take(chosen)
            if len(rows.numbers) == 1 or self._may_join(rows):
                yield rows
            else:
                yield from (rows.take(slice(row, row + 1)) for row in range(len(rows.numbers)))

    def _may_join(self, rows: _Rows) -> bool:
        key, safety, count = _shape_of(rows), self._pipeline.rows, len(rows.numbers)
        if key not in self._verdicts:
            self._verdicts[key] = safety.of_joining(self._wanted, rows.inputs)
        verdict = self._verdicts[key]
        if not verdict.mixing and verdict.needs_trial(rows.inputs, count):
            good = self._good_parts(rows)  # a bad row would spoil the trial
            if sum(len(part.numbers) for part in good) < 2:
                return False
            size = max(-(-self._batch_size // 4), _TRIAL_ROWS)
            inputs = [part.inputs for part in good]
            safety.try_joining(verdict, inputs, min(size, count))
            return not (verdict.mixing or verdict.needs_trial(join_rows(inputs)))
        return not verdict.mixing

    def _good_parts(self, rows: _Rows) -> list[_Rows]:
        if not isinstance(self._compute(rows), ModuleError | InputError):
            return [rows]
        halves = rows.halves() if len(rows.numbers) > 1 else []
        return [part for half in halves for part in self._good_parts(half)]

    def _compute(self, rows: _Rows) -> Batch | Exception:
        return next(self._map([rows.inputs]))

    def _map(self, batches: Iterable[Batch]) -> Iterator[Batch | Exception]:
        return self._pipeline.map(batches, outputs=self._wanted, return_exceptions=True)

    def _settled(self, rows: _Rows, result: Batch | Exception) -> Iterator[Computed | BadRow]:
        """A batch that failed is halved, until the row at fault stands alone."""
        count = len(rows.numbers)
        if isinstance(result, Exception) and not isinstance(result, ModuleError | InputError):
            raise result
        if not isinstance(result, Exception) and split_rows(result, [count]) is not None:
            yield Computed(rows.numbers, self._pipeline.in_stated_types(result))
        elif count > 1:
            for half in rows.halves():
                yield from self._settled(half, self._compute(half))
        elif isinstance(result, Exception):
            number = int(rows.numbers[0])
            yield BadRow(number, result.reworded(f"{rows.place(number)}: {result}"))
        else:
            raise has_no_rows(next(k for k in result if not split_rows({k: result[k]}, [1])))


def has_no_rows(reference: str) -> SpecError:
    return SpecError(
        f"output '{reference}' does not have a row for each row of the data, so it cannot be "
        "computed in batches; take it out of `outputs`, or run without --batch-size into a "
        ".json file",
        "outputs",
    )


def _readable(
    piece: Piece, start: int, stop: int, first: int, report: Callable[[BadRow], None]
) -> Iterator[_Rows]:
    """A range that cannot be converted is halved, down to rows that are bad or of another shape."""
    try:
        inputs = piece.inputs(start, stop)
    except UserError as error:
        if stop - start == 1:
            report(BadRow(first + start, error.with_traceback(None)))
            return
    else:
        numbers = np.arange(first + start, first + stop)
        yield _Rows(numbers, lambda number: piece.place(number - first), inputs)
        return
    middle = (start + stop) // 2
    yield from _readable(piece, start, middle, first, report)
    yield from _readable(piece, middle, stop, first, report)


def _shape_of(rows: _Rows) -> Hashable:
    return tuple(shape_of(value)[1:] for value in rows.inputs.values())


def _by_shape(parts: list[_Rows]) -> Iterator[list[_Rows]]:
    groups: dict[Hashable, list[_Rows]] = {}
    for part in parts:
        groups.setdefault(_shape_of(part), []).append(part)
    return iter(groups.values())


def _joined(parts: list[_Rows]) -> _Rows:
    if len(parts) == 1:
        return parts[0]
    numbers = np.concatenate([part.numbers for part in parts])
    return _Rows(numbers, parts[0].place, join_rows([part.inputs for part in parts]))
