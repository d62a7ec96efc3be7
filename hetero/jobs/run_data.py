"""What running in batches asks of a spec and its data."""

from collections.abc import Collection, Sequence

from hetero.data import TableOptions
from hetero.data.reading.dataset import Dataset
from hetero.data.reading.pieces import Reading, with_any_rows
from hetero.data.stores import Location
from hetero.errors import SpecError
from hetero.jobs.run_batches import has_no_rows, window_for
from hetero.modules import Blueprint
from hetero.spec import PipelineSpec, source_of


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
    inputs = {name: declared for name, declared in spec.inputs.items() if name in needed}
    for declared in inputs.values():
        if declared.shape and declared.shape[0] not in (-1, 1):
            raise SpecError(
                f"an input has the shape {declared.shape}, so its rows cannot be taken in "
                "batches; make its first size -1",
                "inputs",
            )
    if not inputs:
        raise has_no_rows(spec.outputs[0])
    reading = Reading(with_any_rows(inputs), keep, table, window_for(batch_size), keeps_unicode)
    return Dataset(data, reading, leave_out)


def _check_outputs_have_rows(spec: PipelineSpec) -> None:
    blueprint = Blueprint(spec)
    blueprint.check()
    reducing = {module.name for module in spec.modules if module.reduction}
    # An input that takes exactly one row has its rows run alone.
    fixed = {declared.shape[0] for declared in spec.inputs.values() if declared.shape} & {1}
    for reference, (_, shape) in blueprint.outputs().items():
        lacks_rows = shape is not None and not (shape and shape[0] in {-1, *fixed})
        if lacks_rows or source_of(reference) in reducing:
            raise has_no_rows(reference)
