"""How `hetero train` shows its progress on stderr: a bar on a terminal, and lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn
from typer import echo

from hetero.jobs.train_loop import TrainLoop

_SECONDS_BETWEEN_LINES = 10.0  # within a long epoch
_EPOCH_LINES = 100  # more epochs than this, and only every so-many-th has a line


@contextlib.contextmanager
def showing_progress(loop: TrainLoop) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _Lines(loop).after_step
        return
    columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    with Progress("{task.description}", *columns, "{task.fields[loss]}", console=console) as bar:
        task = bar.add_task("starting", total=_total(loop), completed=_done(loop), loss="")
        yield lambda: bar.update(
            task,
            completed=_done(loop),
            description=_epoch(loop),
            loss="  ".join([_loss(loop), *_validation(loop)]),
        )


class _Lines:
    def __init__(self, loop: TrainLoop) -> None:
        self._loop = loop
        self._last_line = time.monotonic()
        self._first_step_ended = 0.0  # the pace is taken from then on: that step pays for set-up
        self._timed_steps = -1

    def after_step(self) -> None:
        loop, now = self._loop, time.monotonic()
        self._first_step_ended = self._first_step_ended or now
        self._timed_steps += 1
        stride = -(-loop.epochs // _EPOCH_LINES)
        ends_epoch = loop.position.batch == 0 and loop.position.epoch % stride == 0
        if not (ends_epoch or loop.is_finished or now > self._last_line + _SECONDS_BETWEEN_LINES):
            return
        self._last_line = now
        _, terms = loop.history.epoch_means()
        parts = [_epoch(loop), f"step {loop.step}", _loss(loop)]
        if len(terms) > 1:
            parts.append(f"({', '.join(f'{term} {mean:.4g}' for term, mean in terms.items())})")
        if not loop.position.batch:
            parts += _validation(loop)
        if self._timed_steps:
            pace = (now - self._first_step_ended) / self._timed_steps
            left = round(pace * (_total(loop) - _done(loop)))
            parts.append(f"{timedelta(seconds=left)} left")
        echo("  ".join(parts), err=True)


def _done(loop: TrainLoop) -> int:
    return loop.data.batches_before(loop.position)


def _total(loop: TrainLoop) -> int:
    return loop.epochs * loop.data.batches_per_epoch


def _epoch(loop: TrainLoop) -> str:
    return f"epoch {loop.current_epoch}/{loop.epochs}"


def _validation(loop: TrainLoop) -> list[str]:
    results = (loop.validation and loop.validation.latest) or {}
    numbers = [f"{name} {each:.4g}" for name, each in results.items() if isinstance(each, float)]
    return [f"validation: {', '.join(numbers)}"] if numbers else []


def _loss(loop: TrainLoop) -> str:
    loss, _ = loop.history.epoch_means()
    return f"loss {loss:.4g}"
