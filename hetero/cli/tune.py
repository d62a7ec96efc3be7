"""`hetero tune`."""

import math
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

from hetero.cli import options
from hetero.cli.destinations import check_destinations
from hetero.cli.loading import locate, open_spec, tell
from hetero.cli.signals import exit_on_stop_signals
from hetero.errors import SpecError

_CLOSING_SECONDS = 3.0


@options.with_table_flags
def tune(
    spec: options.Spec,
    data: options.Data,
    output: Annotated[Path, Option(help="Where to write the tuned spec.", show_default=False)],
    max_seconds: Annotated[float, Option(help="The most that all of it may take.")] = 100.0,
    tolerance: Annotated[
        float | None,
        Option(help="Also try dtype, autocast and quantize, within this relative error for a row."),
    ] = None,
    profile: Annotated[
        Path | None, Option(help="From `hetero profile --output`, to choose devices by.")
    ] = None,
    address: options.Address = None,
    fallback: options.Fallback = None,
    weights: options.Weights = None,
    **table_flags: Any,
) -> None:
    """Choose devices, replicas, threads, batch size and arithmetic by measuring; write the spec."""
    deadline = time.monotonic() + max_seconds - _CLOSING_SECONDS
    if not 0 < max_seconds < 1e6:
        raise SpecError(f"--max-seconds is {max_seconds:g}; give a number above 0, such as 60")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise SpecError(f"--tolerance is {tolerance:g}; give a relative error, such as 0.01")
    exit_on_stop_signals()
    loaded = open_spec(spec, fallback=fallback, weights=weights)
    source = locate(data)
    check_destinations({"--output": output}, loaded, spec=spec, data=source, profile=profile)

    from hetero.actors.cluster import connect
    from hetero.data import TableOptions, dump_json
    from hetero.data.writing import check_writable, write_atomically
    from hetero.modules import is_foreign
    from hetero.pipeline.pipeline import Pipeline
    from hetero.pipeline.planning import plan
    from hetero.runtime.resources import measure_memory
    from hetero.scheduler import fallback_notes
    from hetero.scheduler.profile import load_profile
    from hetero.tuning.drafts import Draft
    from hetero.tuning.sample import Sample
    from hetero.tuning.tuner import Tuner

    check_writable(output, in_place=False)
    measured = None if profile is None else load_profile(profile, loaded)
    with redirect_stdout(sys.stderr):  # nothing that a module prints may get into the JSON
        for note in fallback_notes(plan(loaded, address=address).workers):
            tell(f"note: {note}")
        sample = Sample(loaded, loaded.outputs, source, TableOptions(**table_flags))
        with connect(address) as connection:
            outcome = Tuner(
                Draft.read(spec, fallback=fallback, weights=weights and loaded.weights),
                sample,
                partial(Pipeline, address=address),
                measure_memory(connection.resources()),
                deadline=deadline,
                profile=measured,
                tolerance=tolerance,
                tell=tell,
            ).run()
    write_atomically(output, outcome.draft.encode(output))
    is_elsewhere = output.absolute().parent.resolve() != spec.absolute().parent.resolve()
    if is_elsewhere and any(is_foreign(module.type) for module in loaded.modules):
        tell(f"note: modules that lie beside {spec} must be importable wherever {output} is used")
    keys = ["before", "predicted", "measured", *["error"] * (tolerance is not None)]
    echo(dump_json({key: float(f"{getattr(outcome, key):.5g}") for key in keys}))
