"""The original pipeline's answers, which every change must give too."""

import math
from typing import Any

import torch
from torch import Tensor

from hetero.adapters import ragged
from hetero.data.batches import Batch, join_results, split_rows, take_rows
from hetero.pipeline.agreement import agree, tolerance_for
from hetero.pipeline.pipeline import Pipeline
from hetero.tuning.arithmetic import precision_of
from hetero.tuning.workload import Workload


class Answers:
    """With a `most_error`, `errors` has by batch size the last one that was measured."""

    def __init__(
        self, pipeline: Pipeline, workload: Workload, size: int, most_error: float | None = None
    ) -> None:
        self.errors: dict[int, float] = {}
        self._most_error = most_error
        self._precision = precision_of(pipeline.spec)
        self._plan = pipeline.plan
        self._workload = workload
        self._size = size
        self._by_batch = workload.answers(pipeline, size)
        self._joined = _joined(self._by_batch, workload.rows)

    @property
    def have_rows(self) -> bool:
        """Without a row of one shape for each row, no other batch size can be compared."""
        return self._joined is not None

    def vary(self, pipeline: Pipeline) -> bool:
        """With a row's neighbours. Larger batches may not show it, as they repeat the sample."""
        assert self._joined is not None
        twice, spec = torch.tensor([0, 0]), pipeline.spec
        found = pipeline.submit(take_rows(self._workload.batches(self._size)[0], twice)).result()
        first = split_rows(self._joined, [1, self._workload.rows - 1])
        tolerance = tolerance_for(spec, spec.outputs, [self._plan, pipeline.plan])
        return first is None or not agree(found, join_results([first[0]] * 2), tolerance)

    def are_given_by(self, pipeline: Pipeline, size: int) -> bool:
        """Only another precision may take them further apart than rounding does."""
        spec = pipeline.spec
        found: Any = self._workload.answers(pipeline, size)
        expected: Any = self._by_batch
        if size != self._size:
            copies = self._workload.copies(size)
            expected = join_results([self._joined] * copies)
            found = _joined(found, copies * self._workload.rows)
        if self._most_error is not None:
            self.errors[size] = relative_error(found, expected)
            if self.errors[size] > self._most_error:
                return False
        if precision_of(spec) != self._precision:
            return True
        tolerance = tolerance_for(spec, spec.outputs, [self._plan, pipeline.plan])
        return agree(found, expected, tolerance)


def relative_error(found: Any, expected: Any) -> float:
    """The largest of any row of any output: the norm of its difference, over the expected norm.

    It is infinite where a shape differs, or anything but a float, such as a label or a token.
    """
    if ragged.is_jagged(found) and ragged.is_jagged(expected):
        found, expected = ([row[None] for row in rows.unbind()] for rows in (found, expected))
    elif isinstance(found, float) and isinstance(expected, float):
        found, expected = torch.tensor([found, expected], dtype=torch.float64)
    elif isinstance(found, dict) and isinstance(expected, dict):
        found, expected = list(found.items()), list(expected.items())
    if isinstance(found, list | tuple) and isinstance(expected, list | tuple):
        is_alike = len(found) == len(expected)
        return max(map(relative_error, found, expected), default=0.0) if is_alike else math.inf
    if not (_has_floats(found) and _has_floats(expected) and found.shape == expected.shape):
        return 0.0 if agree(found, expected, 0.0) else math.inf
    wide = torch.promote_types(expected.dtype, torch.float64)
    rows = len(expected) if expected.ndim else 1
    found, expected = (side.to_dense().to(wide).reshape(rows, -1) for side in (found, expected))
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    distances = (found - expected).masked_fill(is_same, 0).norm(dim=1)
    errors = distances / expected.nan_to_num(0, 0, 0).norm(dim=1)
    return errors.masked_fill(distances == 0, 0).nan_to_num(math.inf, math.inf).max().item()


def _has_floats(value: Any) -> bool:
    is_inexact = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    return is_inexact and value.numel() > 0


def _joined(answers: list[Batch], rows: int) -> Batch | None:
    try:
        whole = join_results(answers)
    except (ValueError, RuntimeError):
        return None
    return whole if split_rows(whole, [rows]) is not None else None
