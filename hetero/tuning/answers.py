"""The original pipeline's answers, which every change must give too."""

import torch

from hetero.data.batches import Batch, join_results, split_rows, take_rows
from hetero.pipeline.agreement import agree, tolerance_for
from hetero.pipeline.pipeline import Pipeline
from hetero.tuning.workload import Workload


class Answers:
    def __init__(self, pipeline: Pipeline, workload: Workload, size: int) -> None:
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
        spec, found = pipeline.spec, self._workload.answers(pipeline, size)
        tolerance = tolerance_for(spec, spec.outputs, [self._plan, pipeline.plan])
        if size == self._size:
            return agree(found, self._by_batch, tolerance)
        copies = self._workload.copies(size)
        expected = join_results([self._joined] * copies)
        return agree(_joined(found, copies * self._workload.rows), expected, tolerance)


def _joined(answers: list[Batch], rows: int) -> Batch | None:
    try:
        whole = join_results(answers)
    except (ValueError, RuntimeError):
        return None
    return whole if split_rows(whole, [rows]) is not None else None
