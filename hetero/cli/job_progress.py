"""How a job shows its progress on stderr, and what set its pace."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress
from typer import echo

from hetero.jobs.run_job import RunJob
from hetero.pipeline.pipeline import Pipeline

_SECONDS_BETWEEN_LINES = 10.0
_BUSY = 0.5  # a worker that computes for less of the time is waiting for the caller


@contextlib.contextmanager
def showing_rows(job: RunJob, pipeline: Pipeline) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each batch: a bar on a terminal, and lines in a log."""
    console, started = Console(stderr=True), time.monotonic()
    next_line = started

    def status() -> str:
        handled = job.done + job.skipped
        rate = (handled - job.resumed_from) / (time.monotonic() - started)
        left = timedelta(seconds=round((job.total - handled) / rate)) if rate else "?"
        skipped = f"  {job.skipped:,} skipped" if job.skipped else ""
        return f"{handled:,}/{job.total:,} rows{skipped}  {rate:,.1f} rows/s  {left} left"

    def print_line() -> None:
        nonlocal next_line
        if time.monotonic() >= next_line or job.done + job.skipped == job.total:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            echo(status(), err=True)

    if console.is_interactive:
        with Progress(BarColumn(), "{task.description}", console=console) as bar:
            task = bar.add_task("starting", total=job.total, completed=job.done)
            yield lambda: bar.update(task, completed=job.done + job.skipped, description=status())
    else:
        yield print_line
    if job.done > job.resumed_from:
        echo(_what_set_the_pace(pipeline, time.monotonic() - started), err=True)


def _what_set_the_pace(pipeline: Pipeline, seconds: float) -> str:
    plan, totals = pipeline.plan, pipeline.statistics().stages
    spent = {stage: totals[stage.index].seconds for stage in plan.stages if stage.index in totals}
    replicas = {worker.name: len(worker.replicas) for worker in plan.workers}
    busy = dict.fromkeys(replicas, 0.0)
    for stage, own in spent.items():
        busy[stage.worker] += own / replicas[stage.worker] / seconds
    worker, share = max(busy.items(), key=lambda item: item[1])
    stage = max((each for each in spent if each.worker == worker), key=spent.__getitem__)
    named = f"stage {stage.index} ({', '.join(stage.modules)}) on worker '{worker}'"
    if share < _BUSY:
        return (
            f"reading and storing rows set the pace; the slowest stage was {named}, busy "
            f"{share:.0%} of the time"
        )
    return f"{named} set the pace, busy {share:.0%} of the time"
