"""`hetero plan`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from hetero.cli import options
from hetero.cli.destinations import check_destinations
from hetero.cli.loading import open_spec
from hetero.errors import SpecError


def plan(
    spec: options.Spec,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    svg: Annotated[Path | None, Option(help="Also draw the plan into this file.")] = None,
    address: options.Address = None,
    fallback: options.Fallback = None,
    weights: options.Weights = None,
    in_process: options.InProcess = False,
    profile: Annotated[
        Path | None, Option(help="From `hetero profile --output`, for `device: auto` to choose by.")
    ] = None,
) -> None:
    """Check a spec, and show its workers, stages, crossings and casts. Starts no actor."""
    loaded = open_spec(spec, fallback=fallback, weights=weights)
    check_destinations({"--svg": svg}, loaded, spec=spec, profile=profile)

    from hetero.pipeline import planning
    from hetero.scheduler import fallback_notes, to_json, to_svg, to_table

    planned = planning.plan(loaded, address=address, in_process=in_process, profile=profile)
    if svg is not None:
        try:
            svg.write_text(to_svg(planned), encoding="utf-8")
        except OSError as error:
            raise SpecError(
                f"{svg}: cannot be written ({error.strerror}); check the path"
            ) from None
    if as_json:
        for note in fallback_notes(planned.workers):
            echo(f"note: {note}", err=True)
        echo(json.dumps(to_json(planned), indent=2, ensure_ascii=False))
    else:
        echo(to_table(planned))
