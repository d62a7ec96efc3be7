"""`hetero run`."""

import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from hetero.cli import options
from hetero.cli.jobs import check_outlives_job
from hetero.cli.loading import open_spec


def run(
    spec: options.Spec,
    data: options.Data,
    output: Annotated[
        Path | None, Option(help="Write a .json, .npz or .safetensors file, and print nothing.")
    ] = None,
    address: options.Address = None,
    fallback: options.Fallback = None,
    weights: options.Weights = None,
    trace: options.Trace = None,
    wait_for_nodes: options.WaitForNodes = 0.0,
) -> None:
    """Run a pipeline once on a data file, and print its outputs as JSON."""
    # Unwinding, as on Ctrl-C, closes the pipeline; the default action would leave its actors.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    loaded = open_spec(spec, fallback=fallback, weights=weights)
    check_outlives_job("--output", output)
    check_outlives_job("--trace", trace)

    from hetero.data import read_data
    from hetero.data.writing import check_output_path, encode_json, write_outputs

    if output is not None:
        check_output_path(output)
    inputs = read_data(data, loaded, loaded.needed(loaded.outputs))

    from hetero.engine.pipeline import Pipeline
    from hetero.scheduler import fallback_notes

    # Whatever a module or Ray prints must not end up inside the JSON.
    with (
        redirect_stdout(sys.stderr),
        Pipeline(loaded, address=address, wait_for_nodes=wait_for_nodes, trace=trace) as pipeline,
    ):
        for note in fallback_notes(pipeline.plan.workers):
            echo(f"note: {note}", err=True)
        outputs = pipeline.submit(inputs).result()
    if output is None:
        echo(encode_json(outputs), nl=False)
    else:
        write_outputs(output, outputs)
