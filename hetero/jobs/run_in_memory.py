"""`hetero run` where all outputs make one value, which is printed or written as one file.

It has the steps of a `RunJob`. But it keeps no folder, so an output need not have rows.
"""

import contextlib
from collections.abc import Callable

import numpy as np
import torch

from hetero.data import TableOptions, read_data
from hetero.data.batches import Batch, join_results, reordered
from hetero.data.results.whole import check_output, encode_json, write_outputs
from hetero.data.stores import Location
from hetero.errors import InputError, SpecError
from hetero.jobs.run_batches import BadRow, BatchRunner
from hetero.jobs.run_data import open_dataset
from hetero.modules import Blueprint
from hetero.pipeline.pipeline import Pipeline
from hetero.spec import PipelineSpec


class RunInMemory:
    """With no `batch_size` the whole data is one batch. Making one checks the data and `output`."""

    def __init__(
        self,
        spec: PipelineSpec,
        data: Location,
        output: Location | None,
        batch_size: int | None,
        table: TableOptions,
    ) -> None:
        self._output, self._batch_size = output, batch_size
        self.outputs: Batch = {}
        if output is not None:
            check_output(output, lambda: _known_dtypes(spec))
        if batch_size is None:
            self._inputs = read_data(data, spec, spec.needed(spec.outputs), table)
        else:
            self._dataset = open_dataset(spec, data, batch_size, table)
            next(self._dataset.pieces(), None)  # which finds a missing file or column

    def opened(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def compute(self, pipeline: Pipeline, after_batch: Callable[[], None]) -> None:
        if self._batch_size is None:
            self.outputs = pipeline.in_stated_types(pipeline.submit(self._inputs).result())
            return
        numbers, parts = [], []
        for result in BatchRunner(pipeline, self._batch_size).run(self._dataset):
            if isinstance(result, BadRow):
                raise result.error
            numbers.append(result.numbers)
            parts.append(result.outputs)
            after_batch()
        if not parts:
            raise InputError("the data has no rows; add some")
        try:
            whole = join_results(parts)
        except ValueError as error:
            raise SpecError(
                f"the outputs of the batches cannot be joined, as {error}; write a .jsonl or "
                ".parquet file, whose rows may differ"
            ) from None
        self.outputs = reordered(whole, torch.from_numpy(np.concatenate(numbers).argsort()))

    def publish(self) -> None:
        if self._output is not None:
            write_outputs(self._output, self.outputs)

    def printed(self) -> bytes:
        return encode_json(self.outputs) if self._output is None else b""


def _known_dtypes(spec: PipelineSpec) -> dict[str, str]:
    blueprint = Blueprint(spec)
    blueprint.check()
    return {name: dtype for name, (dtype, _) in blueprint.outputs().items() if dtype}
