"""All of some data at once, as the pipeline's inputs."""

import os
from collections.abc import Collection, Sequence

from hetero.data.batches import Batch, join_rows
from hetero.data.conforming import Value, conform
from hetero.data.reading.options import TableOptions
from hetero.data.reading.pieces import WHOLE, Reading
from hetero.data.stores import Url, locate
from hetero.errors import InputError, summarize
from hetero.spec import PipelineSpec


def read_data(
    path: str | os.PathLike[str] | Url,
    spec: PipelineSpec,
    needed: Collection[str],
    options: TableOptions | None = None,
) -> dict[str, Value]:
    """The needed inputs, in their declared types and shapes. Whatever else it holds is ignored."""
    from hetero.data.reading.dataset import (
        Dataset,  # which imports pyarrow, as no worker or server need
    )

    inputs = {name: declared for name, declared in spec.inputs.items() if name in needed}
    dataset = Dataset(locate(path), Reading(inputs, (), options or TableOptions(), WHOLE))
    if not inputs:
        return {}
    parts = [piece.inputs(0, piece.count) for piece in dataset.pieces()]
    if not parts:
        raise InputError(f"{path}: there are no rows; add the data")
    values = joined(parts, path)
    try:
        return {name: conform(name, inputs[name], values[name]) for name in inputs}
    except InputError as error:
        raise InputError(f"{path}: {error}", error.field) from None


def joined(parts: Sequence[Batch], path: object) -> Batch:
    try:
        return join_rows(parts) if len(parts) > 1 else parts[0]
    except RuntimeError as error:
        raise InputError(
            f"{path}: its files' rows have different shapes ({summarize(error)}); make them agree"
        ) from None
