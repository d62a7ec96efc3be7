"""When a pipeline's snapshots are taken, and of what: everything, or the rows that changed."""

import contextlib
import time
from collections.abc import Collection
from itertools import compress
from typing import NamedTuple

from hetero.data.batches import Batch, size_in_bytes
from hetero.errors import CheckpointError, WorkerLostError
from hetero.pipeline.state.increments import Increment
from hetero.pipeline.state.worker_state import WorkerState
from hetero.runtime.driver import Driver
from hetero.storage.checkpoint import Checkpoint, open_checkpoint
from hetero.storage.history import History
from hetero.storage.row_changes import SavedChanges, read_changes
from hetero.worker.state.changed_rows import ChangedRows
from hetero.worker.torch_settings import current_settings

JOURNAL_BYTES = 128 << 20  # past this, a snapshot is due
# A snapshot is also due when the journal would take this long to replay...
_JOURNAL_SECONDS = 3.0
# ...unless that would spend more than a twentieth of the time on snapshots.
_SECONDS_PER_SNAPSHOT_SECOND = 20
# A batch's ids take a fraction of the room of the rows that they change.
JOURNAL_BYTES_BY_ROWS = 1 << 30
# Until a snapshot has been timed:
_GUESSED_BYTES_A_SECOND = 200e6
_GUESSED_SECONDS_FOR_ROWS = 1.0


class Cost(NamedTuple):
    """Of some steps of the journal: to keep them, and to replay them."""

    bytes: int = 0
    seconds: float = 0.0


class Snapshots:
    """Keeps the history leading to the workers' state, and its journal short.

    Call its methods within `Supervisor.exclusively`.
    """

    def __init__(
        self, driver: Driver, workers: WorkerState, history: History, weight_bytes: int
    ) -> None:
        self.history = history
        self.journal = Cost()
        self.settings = current_settings()  # torch's, under which all the journal's steps ran
        self.unrecorded: set[str] = set()  # addresses whose state the history does not lead to
        self.is_outdated = False  # the snapshot has another identity, so no journal may follow it
        self._driver = driver
        self._workers = workers
        self._has_base = False  # a whole snapshot, so the seed's weights will not do
        self._forgotten_steps = 0  # which only an increment still holds
        firsts = driver.first_replicas
        self._with_tables = list(compress(firsts, driver.call_each(firsts, ChangedRows.count)))
        self._seconds = weight_bytes / _GUESSED_BYTES_A_SECOND  # for a snapshot that falls due
        if self._with_tables:
            self._seconds = min(self._seconds, _GUESSED_SECONDS_FOR_ROWS)
        self._increment: Increment | None = None
        self._covered = Cost()  # what the increment makes needless
        self._has_gap = False  # the workers began an increment that was never written

    def before_step(self, settings: bytes) -> None:
        """Take a snapshot if one is due. It raises for an increment that could not be written."""
        has_other_settings = self.journal.seconds > 0 and settings != self.settings
        if self.unrecorded or has_other_settings or self.is_outdated:
            self.take_whole()  # or a replay would go wrong
        self.settings = settings
        most_bytes = JOURNAL_BYTES_BY_ROWS if self._with_tables else JOURNAL_BYTES
        most_seconds = max(_JOURNAL_SECONDS, self._seconds * _SECONDS_PER_SNAPSHOT_SECOND)
        if self._increment is not None:
            if self._increment.has_ended or self.journal.bytes > 2 * most_bytes:
                self._finish_increment()
        elif self.journal.bytes > most_bytes or self.journal.seconds > most_seconds:
            self._begin()

    def count_step(self, batch: Batch, started: float) -> None:
        """The journal has one more step, which began at this `time.monotonic()`."""
        self._workers.step += 1
        size, seconds = size_in_bytes(batch), time.monotonic() - started
        self.journal = Cost(self.journal.bytes + size, self.journal.seconds + seconds)

    def expect_unrecorded_change(self, addresses: Collection[str]) -> None:
        """From now to the next snapshot, these workers cannot be replaced."""
        if self.journal.seconds > 0:
            self.take_whole()  # so that replacing another worker needs no replay
        self.unrecorded.update(addresses)

    def empty_journal(self) -> None:
        self._finish_increment()
        self._begin()
        self._finish_increment()

    def take_whole(self) -> None:
        if self.unrecorded:
            self._workers.replicas.share_buffers()
        self.cancel()
        started = time.monotonic()
        self.history.replace_snapshot(self._workers.write_checkpoint)
        self.journal, self._forgotten_steps = Cost(), 0
        self._has_base, self.is_outdated = True, False
        self.unrecorded.clear()
        if self._with_tables:
            with contextlib.suppress(WorkerLostError):  # it will be loaded from this very base
                self._driver.call_each(self._driver.workers.addresses, ChangedRows.reset)
        else:
            self._seconds = time.monotonic() - started

    def cancel(self) -> None:
        """Give up the increment that is being written."""
        if self._increment is not None:
            self._increment.cancel()
        self._increment = None

    def open(self) -> tuple[Checkpoint | None, SavedChanges | None, int]:
        """The latest whole snapshot, the increments to it, and the step that they lead to."""
        folder = self.history.snapshot()
        if folder is None:
            return None, None, 0
        base, changes = open_checkpoint(folder), read_changes(folder)
        step = changes.step if changes else base.manifest.step if base else 0
        lacks_base = base is None and (self._has_base or self.history.is_durable)
        before_journal = min(self.history.steps(), default=0) - 1
        if lacks_base or max(before_journal, self._forgotten_steps) > step:
            raise CheckpointError(f"the snapshot in {folder} is gone")
        return base, SavedChanges(folder, changes) if changes else None, step

    def _begin(self) -> None:
        if not self._with_tables:
            self.take_whole()
            return
        folder, follows, self._has_gap = self.history.begin_increment(), not self._has_gap, True
        self._increment = Increment(self._driver, self._workers, self._with_tables, folder, follows)
        self._covered = self.journal

    def _finish_increment(self) -> None:
        if (increment := self._increment) is None:
            return
        increment.wait()  # if this is interrupted, the thread must not be forgotten
        self._increment = None
        if increment.error is not None:
            raise increment.error.again()
        if increment.is_written:
            self._has_gap, self._seconds = False, increment.seconds
            self.history.forget_steps(increment.step)
            self._forgotten_steps = increment.step
            journal, covered = self.journal, self._covered
            self.journal = Cost(journal.bytes - covered.bytes, journal.seconds - covered.seconds)
