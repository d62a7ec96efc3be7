"""What running in batches asks of a spec and its data, and the result of one that is no job."""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from hetero.data import TableOptions
from hetero.data.batches import Batch, join_results, reordered
from hetero.data.dataset import Dataset
from hetero.data.pieces import Reading
from hetero.data.stores import Location
from hetero.errors import InputError, SpecError
from hetero.jobs.run_batches import BadRow, BatchRunner, has_no_rows, window_for
from hetero.modules import Blueprint
from hetero.pipeline.pipeline import Pipeline
from hetero.spec import InputSpec, PipelineSpec, source_of


def open_dataset(
    spec: PipelineSpec,
    data: Location,
    batch_size: int,
    table: TableOptions,
    keep: Sequence[str] = (),
    leave_out: Collection[Location] = (),
    keeps_unicode: bool = False,
) -> Dataset:
    """Raises for a spec that is known to give no row for each row."""
    _check_outputs_have_rows(spec)
    needed = spec.needed(spec.outputs)
    inputs = {name: _of_any_rows(each) for name, each in spec.inputs.items() if name in needed}
    if not inputs:
        raise has_no_rows(spec.outputs[0])
    reading = Reading(inputs, keep, table, window_for(batch_size), keeps_unicode)
    return Dataset(data, reading, leave_out)


def compute_all(pipeline: Pipeline, dataset: Dataset, batch_size: int) -> Batch:
    """The outputs for the whole data, as if it had been one batch."""
    numbers, parts = [], []
    for result in BatchRunner(pipeline, batch_size).run(
        dataset, lambda rows: np.zeros(len(rows), bool)
    ):
        if isinstance(result, BadRow):
            raise result.error
        numbers.append(result.numbers)
        parts.append(result.outputs)
    if not parts:
        raise InputError("the data has no rows; add some")
    try:
        whole = join_results(parts)
    except ValueError as error:
        raise SpecError(
            f"the outputs of the batches cannot be joined, as {error}; write a .jsonl or "
            ".parquet file, whose rows may differ"
        ) from None
    return reordered(whole, torch.from_numpy(np.concatenate(numbers).argsort()))


def _check_outputs_have_rows(spec: PipelineSpec) -> None:
    blueprint = Blueprint(spec)
    blueprint.check()
    reducing = {module.name for module in spec.modules if module.reduction}
    # An input that takes exactly one row has its rows run alone.
    fixed = {each.shape[0] for each in spec.inputs.values() if each.shape} & {1}
    for reference, (_, shape) in blueprint.outputs().items():
        lacks_rows = shape is not None and not (shape and shape[0] in {-1, *fixed})
        if lacks_rows or source_of(reference) in reducing:
            raise has_no_rows(reference)


def _of_any_rows(declared: InputSpec) -> InputSpec:
    if not declared.shape or declared.shape[0] == -1:
        return declared
    if declared.shape[0] != 1:
        raise SpecError(
            f"an input has the shape {declared.shape}, so its rows cannot be taken in batches; "
            "make its first size -1",
            "inputs",
        )
    return declared.model_copy(update={"shape": [-1, *declared.shape[1:]]})
