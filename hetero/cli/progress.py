"""How `hetero train` shows its course on stderr: a bar on a terminal, and lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn
from typer import echo

from hetero.engine.course import Course

_SECONDS_BETWEEN_LINES = 10.0  # within a long epoch
_EPOCH_LINES = 100  # more epochs than this, and only every so-many-th has a line


@contextlib.contextmanager
def showing_progress(course: Course) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _Lines(course).after_step
        return
    columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    with Progress("{task.description}", *columns, "{task.fields[loss]}", console=console) as bar:
        task = bar.add_task("starting", total=_total(course), completed=_done(course), loss="")
        yield lambda: bar.update(
            task, completed=_done(course), description=_epoch(course), loss=_loss(course)
        )


class _Lines:
    def __init__(self, course: Course) -> None:
        self._course = course
        self._last_line = time.monotonic()
        self._first_step_ended = 0.0  # the pace is taken from then on: that step pays for set-up
        self._timed_steps = -1

    def after_step(self) -> None:
        course, now = self._course, time.monotonic()
        self._first_step_ended = self._first_step_ended or now
        self._timed_steps += 1
        stride = -(-course.epochs // _EPOCH_LINES)
        ends_epoch = course.position.batch == 0 and course.position.epoch % stride == 0
        if not (ends_epoch or course.is_finished or now > self._last_line + _SECONDS_BETWEEN_LINES):
            return
        self._last_line = now
        _, terms = course.history.epoch_means()
        parts = [_epoch(course), f"step {course.step}", _loss(course)]
        if len(terms) > 1:
            parts.append(f"({', '.join(f'{term} {mean:.4g}' for term, mean in terms.items())})")
        if self._timed_steps:
            pace = (now - self._first_step_ended) / self._timed_steps
            left = round(pace * (_total(course) - _done(course)))
            parts.append(f"{timedelta(seconds=left)} left")
        echo("  ".join(parts), err=True)


def _done(course: Course) -> int:
    return course.data.batches_before(course.position)


def _total(course: Course) -> int:
    return course.epochs * course.data.batches_per_epoch


def _epoch(course: Course) -> str:
    return f"epoch {course.current_epoch}/{course.epochs}"


def _loss(course: Course) -> str:
    loss, _ = course.history.epoch_means()
    return f"loss {loss:.4g}"
