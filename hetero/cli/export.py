"""`hetero export`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from hetero.cli import options
from hetero.cli.destinations import check_outlives_job
from hetero.cli.loading import local_copy, locate, open_spec
from hetero.errors import SpecError


def export(
    spec: options.Spec,
    output: Annotated[Path, Option(help="A new or empty folder.", show_default=False)],
    checkpoint: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="The folder or URL of a training run. Default: checkpoints/NAME, if it is there.",
        ),
    ] = None,
    weights: options.Weights = None,
    module: Annotated[
        str | None, Option(help="Which hf.Model or hf.Generate, if the spec has several.")
    ] = None,
    merge: Annotated[
        bool, Option("--merge", help="Add the adapters to their base, and write the whole model.")
    ] = False,
) -> None:
    """Write a fine-tuned hf.Model, or its adapters, as a folder that from_pretrained loads."""
    loaded = open_spec(spec)
    check_outlives_job("--output", output)
    if checkpoint is not None and weights is not None:
        raise SpecError("--checkpoint and --weights both name the weights; give one of the two")

    from hetero.jobs.export import export_pretrained, trained_weights
    from hetero.storage.checkpoint import MANIFEST, OPTIMIZER, WEIGHTS
    from hetero.storage.stored_folder import stored_folder

    folder, origin = locate(checkpoint) if checkpoint else None, weights
    with ExitStack() as stack:
        if folder is not None and not isinstance(folder, Path):
            stored = stack.enter_context(stored_folder(folder, (WEIGHTS, OPTIMIZER, MANIFEST)))
            folder, origin = stored.local, checkpoint
        source = local_copy(weights) if weights else trained_weights(loaded, folder, module)
        name = export_pretrained(loaded, source, output, module, merge)
    origin = origin or str(source or "its adapter")
    echo(f"wrote module '{name}', with the weights of {origin}, to {output}", err=True)
