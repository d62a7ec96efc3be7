"""`hetero train`."""

import sys
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option, echo

from hetero.cli import options
from hetero.cli.destinations import (
    check_destinations,
    check_outlives_job,
    check_outside_data,
    is_same_file,
)
from hetero.cli.loading import locate, open_spec, start_pipeline, tell
from hetero.cli.signals import StopRequest, exit_on_stop_signals
from hetero.errors import SpecError


@options.with_table_flags
def train(
    spec: options.Spec,
    data: options.Data,
    epochs: Annotated[int, Option(min=1, help="In all, counting those of earlier runs.")] = 1,
    batch_size: Annotated[int, Option(min=1, help="Rows in each step.")] = 32,
    checkpoint: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="The folder or URL to save in, and to resume from. Default: checkpoints/NAME.",
        ),
    ] = None,
    checkpoint_every: Annotated[
        int | None,
        Option(min=1, help="Steps between saves. Default: each epoch and each minute, if cheap."),
    ] = None,
    micro_batches: Annotated[
        int, Option(min=1, help="Parts of a batch, so that the workers compute at once.")
    ] = 1,
    drop_last: Annotated[
        bool, Option("--drop-last", help="Leave out an epoch's last batch if it is short.")
    ] = False,
    validation: Annotated[
        str | None,
        Option(
            metavar="PATH", help="Data to evaluate after each epoch. The best weights are kept."
        ),
    ] = None,
    patience: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Stop after N validations with no improvement."),
    ] = None,
    data_memory: Annotated[
        int, Option(min=1, metavar="MIB", help="Data that takes more memory is streamed.")
    ] = 256,
    timeout: Annotated[
        float, Option(min=0.001, help="Seconds that a step may take, a recovery included.")
    ] = 300.0,
    address: options.Address = None,
    fallback: options.Fallback = None,
    weights: options.Weights = None,
    trace: options.Trace = None,
    wait_for_nodes: options.WaitForNodes = 0.0,
    in_process: options.InProcess = False,
    **table_flags: Any,
) -> None:
    """Train a pipeline on a data file, resuming from its checkpoint if there is one."""
    exit_on_stop_signals()
    loaded = open_spec(spec, fallback=fallback, weights=weights)
    for field in ("loss", "optimizer"):
        if not getattr(loaded, field):
            raise SpecError(f"{spec}: training needs `{field}` in the spec; add it", field)
    if patience is not None and validation is None:
        raise SpecError("--patience counts validations; add --validation, or leave it out")
    place = locate(checkpoint) if checkpoint else Path("checkpoints", loaded.name)
    check_outlives_job("--checkpoint", place)
    source, held_out_source = locate(data), locate(validation) if validation else None
    check_outside_data("--checkpoint", place, source, held_out_source)

    from hetero.cli.progress import showing_steps
    from hetero.data import TableOptions, dump_json
    from hetero.data.writing import check_writable
    from hetero.jobs.epochs import open_epochs
    from hetero.jobs.train_loop import FILES, TrainLoop
    from hetero.jobs.training_data import TrainingData
    from hetero.pipeline.running.evaluation import check_can_evaluate
    from hetero.pipeline.state.manager import of_another_model
    from hetero.storage.checkpoint import WEIGHTS, saved_manifest
    from hetero.storage.folder_lock import locked_folder
    from hetero.storage.stored_folder import stored_folder

    with ExitStack() as stack:
        if isinstance(place, Path):
            stored, folder = None, place
        else:
            stored = stack.enter_context(stored_folder(place, FILES))
            folder = stored.local
        # A run may begin with the weights of its own folder, which a checkpoint then stands in for.
        saved = saved_manifest(folder)
        if saved and stored and weights and locate(weights).parent == place:
            loaded = loaded.model_copy(update={"weights": None})
        check_destinations({"--trace": trace}, loaded)
        check_destinations(
            {"--checkpoint": [place / name for name in FILES], "--trace": trace},
            loaded.model_copy(update={"weights": None}) if saved else loaded,
            spec=spec,
            data=source,
            validation=held_out_source,
        )
        if trace is not None:
            check_writable(trace, in_place=True)
        table, most_bytes, held_out = TableOptions(**table_flags), data_memory << 20, None
        if held_out_source is not None:
            check_can_evaluate(loaded)
            held_out = TrainingData(
                loaded, loaded.evaluated, held_out_source, table, most_bytes // 4
            )
        read = partial(
            TrainingData,
            loaded,
            loaded.loss,
            source,
            table,
            is_checked=bool(saved and saved.position),
        )
        position = saved.position if saved else {}
        batches = open_epochs(
            read, most_bytes, position, batch_size, drop_last, loaded.seed, folder
        )
        if window := batches.order.window:
            pace = f"{window:,} rows at a time (--data-memory)"
            tell(f"note: the data is streamed {pace}, from {folder}")
        # Whatever a module or Ray prints must not end up inside the JSON.
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(locked_folder(folder, "training run"))
        loop = TrainLoop(loaded, batches, epochs, folder, held_out, patience, stored)
        began_without = saved is not None and saved.identity.get("start") == ""
        if weights and began_without and not is_same_file(locate(weights), place / WEIGHTS):
            raise of_another_model(place, "the initial weights")
        if stored:
            stored.tidy()
        if loop.is_finished and not loop.owes_validation:
            done = loop.position.epoch
            flag = "--patience" if loop.has_stopped_early else "--epochs"
            tell(f"nothing to do: {place} has reached epoch {done}; raise {flag} to go on")
        else:
            if stored:
                stored.check_writable()
            if loop.is_resumed:
                tell(f"resuming from step {loop.step}, saved in {place}")
            with start_pipeline(
                loop.spec,
                for_training=True,
                address=address,
                timeout=timeout,
                wait_for_nodes=wait_for_nodes,
                trace=trace,
                in_process=in_process,
            ) as pipeline:
                if changed := loop.changes_in(pipeline):
                    tell(f"note: {changed} changed since step {loop.step}; training goes on so")
                stop = StopRequest()
                with showing_steps(loop) as show:
                    loop.train(pipeline, micro_batches, checkpoint_every, show, stop.is_set)
            if loop.has_stopped_early:
                tell(f"stopping early: the last {patience} validation(s) brought no improvement")
            advice = "" if loop.is_finished else "; run the same command to resume"
            tell(f"saved step {loop.step} in {place}{advice}")
    echo(dump_json(loop.summary()))
    if not loop.is_finished:
        raise Exit(stop.exit_status)
