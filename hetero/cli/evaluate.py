"""`hetero evaluate`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

from typer import Option, echo

from hetero.cli import options
from hetero.cli.loading import default_batch_size, locate, open_spec, start_pipeline
from hetero.cli.signals import exit_on_stop_signals

_BATCH_SIZE = 128
_MOST_BYTES_HELD = 64 << 20


@options.with_table_flags
def evaluate(
    spec: options.Spec,
    data: options.Data,
    weights: options.Weights = None,
    batch_size: Annotated[
        int | None,
        Option(
            min=1,
            help="Rows at a time. Default: the spec's batching.max_size, "
            f"or else {_BATCH_SIZE}, or 1 for a class of your own.",
        ),
    ] = None,
    timeout: Annotated[float, Option(min=0.001, help="Seconds that a batch may take.")] = 300.0,
    address: options.Address = None,
    fallback: options.Fallback = None,
    wait_for_nodes: options.WaitForNodes = 0.0,
    in_process: options.InProcess = False,
    **table_flags: Any,
) -> None:
    """Print the spec's loss and metrics over the whole of some data."""
    exit_on_stop_signals()
    loaded = open_spec(spec, fallback=fallback, weights=weights)

    from hetero.data import TableOptions, dump_json
    from hetero.jobs.training_data import TrainingData
    from hetero.pipeline.running.evaluation import check_can_evaluate

    with redirect_stdout(sys.stderr):  # nothing that a module prints may get into the JSON
        check_can_evaluate(loaded)
        table = TableOptions(**table_flags)
        rows = TrainingData(loaded, loaded.evaluated, locate(data), table, _MOST_BYTES_HELD)
        size = batch_size or default_batch_size(loaded, loaded.evaluated, _BATCH_SIZE)
        keywords = {"address": address, "timeout": timeout, "wait_for_nodes": wait_for_nodes}
        with start_pipeline(loaded, in_process=in_process, **keywords) as pipeline:
            results = pipeline.evaluate(rows.runs_of(size))
    echo(dump_json(results))
