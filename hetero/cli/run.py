"""`hetero run`."""

import sys
from contextlib import redirect_stdout
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

from typer import Option, echo

from hetero.cli import options
from hetero.cli.destinations import check_destinations, check_outlives_job
from hetero.cli.loading import default_batch_size, locate, open_spec, start_pipeline
from hetero.cli.signals import exit_on_stop_signals
from hetero.errors import SpecError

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
    parallel: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="For a FOLDER/: N pipelines share the files, each reading and writing its own.",
            rich_help_panel="A job",
        ),
    ] = None,
    **table_flags: Any,
) -> None:
    """Run a pipeline on some data: at once, printing its outputs as JSON, or as a job."""
    exit_on_stop_signals()
    loaded = open_spec(spec, fallback=fallback, weights=weights)
    source, target = locate(data), locate(output) if output else None
    check_outlives_job("--output", target)

    from hetero.cli.parallel import check_parallel, run_in_parallel
    from hetero.cli.progress import showing_rows, telling_how_far
    from hetero.data import TableOptions
    from hetero.data.results.rows import is_row_format
    from hetero.data.writing import check_writable
    from hetero.jobs.job_output import JobOutput
    from hetero.jobs.pace import what_set_the_pace
    from hetero.jobs.run_in_memory import RunInMemory
    from hetero.jobs.run_job import JobOptions, RunJob
    from hetero.jobs.shared_folder import has_shared_rows

    table, skips = TableOptions(**table_flags), on_error is OnError.SKIP
    in_parts = bool(output and output.endswith("/"))
    rows = None
    if target is not None and (in_parts or is_row_format(target.suffix)):
        rows = JobOutput(target, in_parts)
        rows.check()
    written = rows.to_check(skips) if rows else target
    check_destinations({"--output": written, "--trace": trace}, loaded, spec=spec, data=source)
    if trace is not None:
        check_writable(trace, in_place=True)
    check_parallel(parallel, in_parts, in_process, trace)
    keywords: dict[str, Any] = {"address": address, "timeout": timeout}
    keywords |= {"wait_for_nodes": wait_for_nodes, "trace": trace, "in_process": in_process}
    with redirect_stdout(sys.stderr):  # nothing that a module prints may get into the JSON
        job = None
        if rows:
            columns = list(dict.fromkeys(filter(None, map(str.strip, keep.split(",")))))
            size = batch_size or default_batch_size(loaded, loaded.outputs, DEFAULT_BATCH_SIZE)
            job = JobOptions(source, rows, size, columns, skips, table, restart)
        elif keep or restart or skips:
            raise SpecError(
                "--keep, --on-error and --restart are for a job; give an --output that ends in "
                ".parquet, .jsonl or .csv, or a folder with a slash at its end, such as results/"
            )
        if job is not None and (parallel or has_shared_rows(job.output)):
            printed = run_in_parallel(loaded, job, parallel, weights, keywords)
        else:
            work = (
                RunJob(loaded, job)
                if job is not None
                else RunInMemory(loaded, source, target, batch_size, table)
            )
            with work.opened(), telling_how_far(work):
                with (
                    start_pipeline(loaded, **keywords) as pipeline,
                    showing_rows(work, partial(what_set_the_pace, pipeline)) as show,
                ):
                    work.compute(pipeline, show)
                work.publish()
            printed = work.printed()
    echo(printed, nl=False)
