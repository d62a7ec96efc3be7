"""What running in batches asks of a spec and its data, and the result of one that is no job."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from hetero.data import TableOptions
from hetero.data.batches import Batch, join_results, split_rows
from hetero.data.dataset import Dataset
from hetero.data.formats import Reading
from hetero.errors import InputError, SpecError
from hetero.jobs.run_batches import BadRow, BatchRunner, has_no_rows, window_for
from hetero.modules import Blueprint
from hetero.pipeline.pipeline import Pipeline
from hetero.spec import InputSpec, PipelineSpec, source_of


def open_dataset(
    spec: PipelineSpec,
    data: Path,
    batch_size: int,
    table: TableOptions,
    keep: Sequence[str] = (),
    leave_out: Collection[Path] = (),
) -> Dataset:
    """Raises for a spec that is known to give no row for each row."""
    _check_outputs_have_rows(spec)
    needed = spec.needed(spec.outputs)
    inputs = {name: _of_any_rows(each) for name, each in spec.inputs.items() if name in needed}
    if not inputs:
        raise has_no_rows(spec.outputs[0])
    return Dataset(data, Reading(inputs, keep, table, window_for(batch_size)), leave_out)


def compute_all(pipeline: Pipeline, dataset: Dataset, batch_size: int) -> Batch:
    """The outputs for the whole data, as if it had been one batch."""
    numbers, parts = list[int](), []
    for result in BatchRunner(pipeline, batch_size).run(dataset, lambda _: ()):
        if isinstance(result, BadRow):
            raise result.error
        numbers += result.numbers
        parts.append(result.outputs)
    if not parts:
        raise InputError("the data has no rows; add some")
    try:
        rows = split_rows(join_results(parts), [1] * len(numbers))
    except ValueError as error:
        raise SpecError(
            f"the outputs of the batches cannot be joined, as {error}; write a .jsonl or "
            ".parquet file, whose rows may differ"
        ) from None
    assert rows is not None
    return join_results([rows[at] for at in torch.tensor(numbers).argsort().tolist()])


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
