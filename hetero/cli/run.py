"""`hetero run`."""

import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, echo

from hetero.cli import options
from hetero.cli.loading import open_spec
from hetero.cli.ray_job import check_outlives_job
from hetero.cli.signals import exit_on_signal
from hetero.errors import SpecError

if TYPE_CHECKING:
    from hetero.spec import PipelineSpec


@options.with_table_flags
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
    **table_flags: Any,
) -> None:
    """Run a pipeline once on a data file, and print its outputs as JSON."""
    signal.signal(signal.SIGTERM, exit_on_signal)
    loaded = open_spec(spec, fallback=fallback, weights=weights)
    check_outlives_job("--output", output)
    check_outlives_job("--trace", trace)

    from hetero.data import TableOptions, read_data
    from hetero.data.writing import check_writable, encode_json, write_outputs

    if trace is not None:
        check_writable(trace, in_place=True)
    if output is not None:
        _check_output(output, trace, loaded)
    inputs = read_data(data, loaded, loaded.needed(loaded.outputs), TableOptions(**table_flags))

    from hetero.pipeline.pipeline import Pipeline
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


def _check_output(output: Path, trace: Path | None, spec: "PipelineSpec") -> None:
    """Refuse before the work whatever is sure to keep its result from being written."""
    from hetero.data.writing import check_holds, check_output_path, holds_only_tensors
    from hetero.modules import Blueprint

    check_output_path(output)
    is_stream = output.exists() and not output.is_file()
    if trace is not None and trace.resolve() == output.resolve() and not is_stream:
        raise SpecError(f"{output}: both --output and --trace name this file; give each its own")
    if holds_only_tensors(output):
        with redirect_stdout(sys.stderr):  # The user's modules may print as they are built.
            blueprint = Blueprint(spec)
            blueprint.check()
            outputs = blueprint.outputs()
        check_holds(output, {name: dtype for name, (dtype, _) in outputs.items() if dtype})
