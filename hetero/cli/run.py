"""`hetero run`."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, echo

from hetero.cli import options
from hetero.cli.destinations import check_destinations
from hetero.cli.loading import default_batch_size, locate, open_spec, start_pipeline
from hetero.cli.signals import exit_on_stop_signals
from hetero.errors import SpecError

if TYPE_CHECKING:
    from hetero.data import TableOptions
    from hetero.data.stores import Location
    from hetero.jobs.run_job import JobOptions
    from hetero.pipeline.pipeline import Pipeline
    from hetero.spec import PipelineSpec


DEFAULT_BATCH_SIZE = 32


class OnError(StrEnum):
    FAIL = "fail"
    SKIP = "skip"


def _job_option(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="A job")


@options.with_table_flags
def run(
    spec: options.Spec,
    data: options.Data,
    output: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="A .parquet, .jsonl or .csv file, or a FOLDER/ of Parquet parts, makes it a job, "
            "which streams and resumes. A .json, .npz or .safetensors file takes what would be "
            "printed. It may be a URL.",
        ),
    ] = None,
    address: options.Address = None,
    fallback: options.Fallback = None,
    weights: options.Weights = None,
    trace: options.Trace = None,
    wait_for_nodes: options.WaitForNodes = 0.0,
    in_process: options.InProcess = False,
    batch_size: Annotated[
        int | None,
        Option(
            min=1,
            help="Rows at a time. Default: all; in a job, the spec's batching.max_size, "
            f"or else {DEFAULT_BATCH_SIZE}, or 1 for a class of your own.",
        ),
    ] = None,
    timeout: Annotated[float, Option(min=0.001, help="Seconds that a batch may take.")] = 300.0,
    keep: Annotated[str, _job_option(help="Columns to copy to the output, such as id,title.")] = "",
    on_error: Annotated[
        OnError, _job_option(help="'skip' lists bad rows in OUTPUT.errors.jsonl, and goes on.")
    ] = OnError.FAIL,
    restart: Annotated[
        bool, _job_option("--restart", help="Discard the rows of an earlier, unfinished run.")
    ] = False,
    **table_flags: Any,
) -> None:
    """Run a pipeline on some data: at once, printing its outputs as JSON, or as a job."""
    exit_on_stop_signals()
    loaded = open_spec(spec, fallback=fallback, weights=weights)
    source, target = locate(data), locate(output) if output else None
    check_destinations({"--output": target, "--trace": trace}, loaded, spec=spec, data=source)

    from hetero.data import TableOptions, dump_json
    from hetero.data.row_writing import is_row_format
    from hetero.data.writing import check_writable, encode_json, write_outputs

    if trace is not None:
        check_writable(trace, in_place=True)
    table = TableOptions(**table_flags)
    start = partial(
        start_pipeline,
        loaded,
        address=address,
        timeout=timeout,
        wait_for_nodes=wait_for_nodes,
        trace=trace,
        in_process=in_process,
    )
    in_parts = bool(output and output.endswith("/"))
    if target is not None and (in_parts or is_row_format(target.suffix)):
        from hetero.jobs.job_output import JobOutput
        from hetero.jobs.run_job import JobOptions

        job_output = JobOutput(target, in_parts)
        job_output.check()
        # A list of bad rows that lies beside an unfinished job's folder is that job's own.
        errors = [] if os.path.exists(job_output.work_folder) else [job_output.errors_file]
        written: dict[str, Any] = {"--output": [*job_output.files(), *errors], "--trace": trace}
        check_destinations(written, loaded, spec=spec, data=source)
        columns = list(dict.fromkeys(filter(None, map(str.strip, keep.split(",")))))
        size = batch_size or default_batch_size(loaded, loaded.outputs, DEFAULT_BATCH_SIZE)
        skips = on_error is OnError.SKIP
        with redirect_stdout(sys.stderr):  # nothing that a module prints may get into the JSON
            summary = _run_job(
                loaded, JobOptions(source, job_output, size, columns, skips, table, restart), start
            )
        echo(dump_json(summary))
        return
    if keep or restart or on_error is OnError.SKIP:
        raise SpecError(
            "--keep, --on-error and --restart are for a job; give an --output that ends in "
            ".parquet, .jsonl, .csv or /"
        )
    if target is not None:
        _check_output(target, loaded)
    with redirect_stdout(sys.stderr):
        outputs = _run_at_once(loaded, source, table, batch_size, start)
    if target is None:
        echo(encode_json(outputs), nl=False)
    else:
        write_outputs(target, outputs)


def _run_at_once(
    spec: "PipelineSpec",
    data: "Location",
    table: "TableOptions",
    batch_size: int | None,
    start: "Callable[[], Pipeline]",
) -> dict[str, Any]:
    if batch_size is None:
        from hetero.data import read_data

        inputs = read_data(data, spec, spec.needed(spec.outputs), table)
        with start() as pipeline:
            return pipeline.submit(inputs).result()

    from hetero.jobs.run_source import compute_all, open_dataset

    dataset = open_dataset(spec, data, batch_size, table)
    next(dataset.pieces(), None)  # which finds a missing file or column before any worker starts
    with start() as pipeline:
        return compute_all(pipeline, dataset, batch_size)


def _run_job(
    spec: "PipelineSpec", job_options: "JobOptions", start: "Callable[[], Pipeline]"
) -> dict[str, int]:
    from hetero.cli.job_progress import showing_rows
    from hetero.jobs.run_job import RunJob

    job = RunJob(spec, job_options)
    with job.opened():
        if job.resumed_from:
            echo(f"resuming: {job.resumed_from:,} of {job.total:,} rows are done", err=True)
        try:
            with start() as pipeline, showing_rows(job, pipeline) as show:
                job.compute(pipeline, show)
            job.publish()
        except SystemExit:
            echo(f"stopped after {job.done:,} rows; run the same command to go on", err=True)
            raise
    if job.skipped:
        listed = job_options.output.errors_file
        echo(f"{job.skipped:,} row(s) were skipped, and are listed in {listed}", err=True)
    return job.summary()


def _check_output(output: "Location", spec: "PipelineSpec") -> None:
    """Refuse before the work whatever is sure to keep its result from being written."""
    from hetero.data.writing import check_holds, check_output_path, holds_only_tensors
    from hetero.modules import Blueprint

    check_output_path(output)
    if holds_only_tensors(output):
        with redirect_stdout(sys.stderr):  # The user's modules may print as they are built.
            blueprint = Blueprint(spec)
            blueprint.check()
            outputs = blueprint.outputs()
        check_holds(output, {name: dtype for name, (dtype, _) in outputs.items() if dtype})
