"""`hetero profile`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

from hetero.cli import options
from hetero.cli.destinations import check_destinations
from hetero.cli.loading import locate, open_spec, start_pipeline
from hetero.cli.signals import exit_on_stop_signals
from hetero.errors import InputError


@options.with_table_flags
def profile(
    spec: options.Spec,
    data: options.Data,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    output: Annotated[
        Path | None, Option(help="Also save the JSON, for the --profile of plan and tune.")
    ] = None,
    svg: Annotated[Path | None, Option(help="Also draw the plan, with its times.")] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Rows at a time. Default: batching.max_size, or 32.")
    ] = None,
    seconds: Annotated[float, Option(min=0.01, max=3600, help="About how long to measure.")] = 4.0,
    address: options.Address = None,
    fallback: options.Fallback = None,
    weights: options.Weights = None,
    **table_flags: Any,
) -> None:
    """Measure each module's time and memory and each crossing, and name what sets the pace."""
    exit_on_stop_signals()
    loaded = open_spec(spec, fallback=fallback, weights=weights)
    source = locate(data)
    check_destinations({"--output": output, "--svg": svg}, loaded, spec=spec, data=source)

    from hetero.actors.cluster import connect
    from hetero.data import TableOptions
    from hetero.data.writing import check_writable, write_atomically
    from hetero.pipeline.planning import plan
    from hetero.scheduler import to_svg
    from hetero.scheduler.profile_table import profile_table
    from hetero.spec import BatchingSpec
    from hetero.tuning.profiling import profile_spec
    from hetero.tuning.sample import Sample

    for path in filter(None, (output, svg)):
        check_writable(path, in_place=False)
    with redirect_stdout(sys.stderr):  # nothing that a module prints may get into the JSON
        plan(loaded, address=address)
        table, notes = TableOptions(**table_flags), []
        trains = bool(loaded.loss and loaded.optimizer)
        sample = Sample(loaded, loaded.outputs, source, table)
        try:
            if trains:
                sample = Sample(loaded, [*loaded.outputs, *loaded.loss], source, table)
        except InputError as error:
            trains, notes = False, [f"training was not measured, as {error}"]
        size = sample.fixed_size or batch_size or (loaded.batching or BatchingSpec()).max_size
        with connect(address) as connection:
            measured, planned = profile_spec(
                loaded,
                sample,
                partial(start_pipeline, address=address),
                size=size,
                seconds=seconds,
                trains=trains,
                has_gpu=any(node.gpus for node in connection.resources().nodes),
            )
    measured.notes += notes
    if output is not None:
        write_atomically(output, measured.to_json())
    if svg is not None:
        timings = {stage.index: stage.seconds for stage in measured.stages}
        write_atomically(svg, to_svg(planned, timings, pace=measured.pace.index).encode())
    echo(measured.to_json() if as_json else profile_table(measured), nl=not as_json)
