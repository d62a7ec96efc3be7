"""When a pipeline's snapshots are taken, and of what: everything, or the rows that changed."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hetero.errors import WorkerLostError
from hetero.pipeline.state.increments import Increment
from hetero.pipeline.state.worker_state import WorkerState
from hetero.runtime.driver import Driver
from hetero.storage.history import JOURNAL_BYTES, History
from hetero.worker.state.changed_rows import ChangedRows

# A snapshot is also due when the journal would take this long to replay...
_JOURNAL_SECONDS = 3.0
# ...unless that would spend more than a twentieth of the time on snapshots.
_SECONDS_PER_SNAPSHOT_SECOND = 20
# A batch's ids take a fraction of the room of the rows that they change, and wait on the disk.
JOURNAL_BYTES_BY_ROWS = 1 << 30
# Until a snapshot has been timed:
_GUESSED_BYTES_A_SECOND = 200e6
_GUESSED_SECONDS_FOR_ROWS = 1.0


class Cost(NamedTuple):
    """Of some steps of the journal: to keep them, and to replay them."""

    bytes: int = 0
    seconds: float = 0.0


class Snapshots:
    """For the holder of a turn."""

    def __init__(
        self, driver: Driver, state: WorkerState, history: History, weight_bytes: int
    ) -> None:
        self.journal = Cost()
        self.forgotten_steps = 0  # which only an increment still holds
        self._driver = driver
        self._state = state
        self._history = history
        firsts = [replicas[0] for replicas in driver.replicas]
        counts = driver.call_each(firsts, ChangedRows.count)
        self._holders = [each for each, count in zip(firsts, counts, strict=True) if count]
        self._is_by_rows = bool(self._holders)
        if self._is_by_rows:
            history.expect_increments()
        self._seconds = weight_bytes / _GUESSED_BYTES_A_SECOND
        self._seconds_for_rows = min(self._seconds, _GUESSED_SECONDS_FOR_ROWS)
        self._increment: Increment | None = None
        self._covered = Cost()  # what the increment makes needless
        self._has_gap = False  # the workers began an increment that was never written

    def count_step(self, size: int, seconds: float) -> None:
        self.journal = Cost(self.journal.bytes + size, self.journal.seconds + seconds)

    def take_if_due(self, step: int, take_whole: Callable[[], None]) -> None:
        """Call it before a step. It raises for an increment that could not be written."""
        increment = self._increment
        if increment is not None:
            if increment.has_ended or self.journal.bytes > 2 * JOURNAL_BYTES_BY_ROWS:
                self._settle(increment)
            return
        is_by_rows = self._is_by_rows
        seconds = self._seconds_for_rows if is_by_rows else self._seconds
        allowed = max(_JOURNAL_SECONDS, seconds * _SECONDS_PER_SNAPSHOT_SECOND)
        most_bytes = JOURNAL_BYTES_BY_ROWS if is_by_rows else JOURNAL_BYTES
        if self.journal.bytes > most_bytes or self.journal.seconds > allowed:
            self._begin(step, take_whole)

    def take_now(self, step: int, take_whole: Callable[[], None]) -> None:
        """Afterwards the journal is empty."""
        if self._increment is not None:
            self._settle(self._increment)
        self._begin(step, take_whole)
        if self._increment is not None:
            self._settle(self._increment)

    def take_whole(self, write: Callable[[Path], None]) -> None:
        self.cancel()
        started = time.monotonic()
        self._history.replace_snapshot(write)
        self._seconds, self.forgotten_steps = time.monotonic() - started, 0
        self.start_afresh()
        if self._holders:
            with contextlib.suppress(WorkerLostError):  # it will be loaded from this very base
                self._driver.call_each(list(self._driver.workers.addresses), ChangedRows.reset)

    def cancel(self) -> None:
        if self._increment is not None:
            self._increment.cancel()
        self._increment = None

    def start_afresh(self) -> None:
        """The workers hold what the snapshot does."""
        self.journal = Cost()

    def _begin(self, step: int, take_whole: Callable[[], None]) -> None:
        if not self._is_by_rows:
            take_whole()
            return
        folder, follows, self._has_gap = self._history.begin_increment(), not self._has_gap, True
        self._increment = Increment(self._driver, self._state, self._holders, folder, step, follows)
        self._covered = self.journal

    def _settle(self, increment: Increment) -> None:
        increment.wait()  # if this is interrupted, the thread must not be forgotten
        self._increment = None
        if increment.error is not None:
            raise increment.error.again()
        if increment.is_written:
            self._has_gap, self._seconds_for_rows = False, increment.seconds
            self._history.forget_steps(increment.step)
            self.forgotten_steps = increment.step
            journal, covered = self.journal, self._covered
            self.journal = Cost(journal.bytes - covered.bytes, journal.seconds - covered.seconds)
