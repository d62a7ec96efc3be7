"""How a job and a training run show their progress on stderr."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

from hetero.cli.loading import tell
from hetero.jobs.run_in_memory import RunInMemory
from hetero.jobs.run_job import Job
from hetero.jobs.train_loop import TrainLoop

_SECONDS_BETWEEN_LINES = 10.0
_EPOCH_LINES = 100  # more epochs than this, and only every so-many-th has a line


class _Status(NamedTuple):
    done: int
    text: str
    is_milestone: bool  # a log gets a line for it, however recent the last one is


@contextlib.contextmanager
def _showing(total: int, done: int, status: Callable[[], _Status]) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each batch: for a bar on a terminal, and lines in a log."""
    console, last_line = Console(stderr=True), time.monotonic()
    bar = Progress(BarColumn(), TaskProgressColumn(), "{task.description}", console=console)
    task = bar.add_task("starting", total=total, completed=done)

    def show() -> None:
        nonlocal last_line
        done, text, is_milestone = status()
        if console.is_interactive:
            bar.update(task, completed=done, description=text)
        elif is_milestone or done == total or time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            tell(text)

    with bar if console.is_interactive else contextlib.nullcontext():
        yield show


def showing_steps(loop: TrainLoop) -> contextlib.AbstractContextManager[Callable[[], None]]:
    total, before = (
        loop.epochs * loop.data.batches_per_epoch,
        loop.data.batches_before(loop.position),
    )
    stride = -(-loop.epochs // _EPOCH_LINES)
    first_step_ended = 0.0  # the pace is taken from then on: that step pays for set-up

    def status() -> _Status:
        nonlocal first_step_ended
        first_step_ended = first_step_ended or time.monotonic()
        done, ends_epoch = loop.data.batches_before(loop.position), not loop.position.batch
        loss, terms = loop.history.epoch_means()
        parts = [
            f"epoch {loop.current_epoch}/{loop.epochs}",
            f"step {loop.step}",
            f"loss {loss:.4g}",
        ]
        if len(terms) > 1:
            parts.append(f"({_listed(terms)})")
        if skipped := loop.history.skipped_steps:
            parts.append(f"{skipped:,} step(s) overflowed and were skipped")
        if loop.validation and loop.validation.latest:
            parts.append(f"validation: {_listed(loop.validation.latest)}")
        if timed := done - before - 1:
            parts.append(_time_left(total - done, timed / (time.monotonic() - first_step_ended)))
        return _Status(done, "  ".join(parts), ends_epoch and loop.position.epoch % stride == 0)

    return _showing(total, before, status)


@contextlib.contextmanager
def showing_rows(
    job: Job | RunInMemory, pace: Callable[[float], str]
) -> Iterator[Callable[[], None]]:
    """Only a job has counted its rows. At the end `pace` says what set it, over so many seconds."""
    if not isinstance(job, Job):
        yield lambda: None
        return
    started, batches = time.monotonic(), itertools.count()

    def status() -> _Status:
        done = job.done + job.skipped
        rate = (done - job.resumed_from) / (time.monotonic() - job.began)
        skipped = f"  {job.skipped:,} skipped" if job.skipped else ""
        text = f"{done:,}/{job.total:,} rows{skipped}  {rate:,.1f} rows/s"
        return _Status(done, f"{text}  {_time_left(job.total - done, rate)}", not next(batches))

    with _showing(job.total, job.done, status) as show:
        yield show
    if job.done > job.resumed_from and (sentence := pace(time.monotonic() - started)):
        tell(sentence)


@contextlib.contextmanager
def telling_how_far(job: Job | RunInMemory) -> Iterator[None]:
    """Where a job goes on from, where it was stopped, and what it left out."""
    if not isinstance(job, Job):
        yield
        return
    if job.resumed_from:
        tell(f"resuming: {job.resumed_from:,} of {job.total:,} rows are done")
    try:
        yield
    except SystemExit:
        tell(f"stopped after {job.done:,} rows; run the same command to go on")
        raise
    if job.skipped:
        tell(f"{job.skipped:,} row(s) were skipped, and are listed in {job.output.errors_file}")


def _time_left(remaining: int, rate: float) -> str:
    return f"{timedelta(seconds=round(remaining / rate)) if rate else '?'} left"


def _listed(results: Mapping[str, Any]) -> str:
    numbers = {name: value for name, value in results.items() if isinstance(value, float)}
    return ", ".join(f"{name} {value:.4g}" for name, value in numbers.items())
