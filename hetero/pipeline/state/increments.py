"""Snapshots of the rows that changed, which a thread writes while training goes on."""

import contextlib
import time
from collections.abc import Sequence
from itertools import chain, compress
from pathlib import Path
from threading import Thread, current_thread

from hetero.errors import ConflictError, HeteroError, ResourceError, WorkerLostError, summarize
from hetero.pipeline.state.worker_state import WorkerState
from hetero.runtime.driver import Driver
from hetero.storage.row_changes import Changes, IncrementWriter, read_changes
from hetero.storage.state_dicts import Without
from hetero.worker.state.changed_rows import ChangedRows
from hetero.worker.training.optimizers import Optimizers

# Once the later increments are this many times as large as the first, one replaces them all. So
# the disk holds a few times the rows that ever changed, and rewriting costs a share of the writing.
_GROWTH = 2
_MOST_INCREMENTS = 256


class Increment:
    """Made between two steps, within `Supervisor.exclusively`. It holds the state as it is then."""

    def __init__(
        self,
        driver: Driver,
        state: WorkerState,
        holders: Sequence[str],
        folder: Path,
        follows_earlier: bool,
    ) -> None:
        """`holders` have tables. Unless it `follows_earlier` ones, it starts from the base."""
        self.step = state.step
        self.seconds = 0.0
        self.is_written = False
        self._driver = driver
        self._layout = state.layout
        self._holders = holders
        self._started = time.monotonic()
        self._is_cancelled = False
        self.error: HeteroError | None = None  # none, if the next can be expected to succeed
        earlier = read_changes(folder) if follows_earlier else None
        self._earlier = None if earlier is None or _is_overgrown(earlier) else earlier
        frozen = driver.collect(holders, Optimizers.freeze_changes, self._earlier is None)
        self._by_rows = self._layout.whole_infos(frozen)
        with contextlib.ExitStack() as stack:
            self._writer = stack.enter_context(IncrementWriter(folder))
            rest = state.saved_weights(), state.optimizer_state()
            self._writer.write_the_rest(*[Without(source, self._by_rows) for source in rest])
            self._closing = stack.pop_all()
        self._thread = Thread(target=self._write, name="hetero-snapshot", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            self._closing.close()
            raise ResourceError(f"cannot take a snapshot ({error}); try again") from error

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> None:
        self._thread.join()

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._thread is not current_thread():  # a collection there may close the pipeline
            self._thread.join()

    def _write(self) -> None:
        try:
            with self._closing, contextlib.suppress(WorkerLostError, ConflictError):
                if self._write_rows():
                    self._writer.commit(self.step, self._by_rows, self._earlier)
                    self.seconds, self.is_written = time.monotonic() - self._started, True
        except HeteroError as error:
            self.error = error
        except Exception as error:
            self.error = ResourceError(f"cannot take a snapshot ({summarize(error)}); try again")

    def _write_rows(self) -> bool:
        """False if it was cancelled."""
        holders = list(self._holders)
        while holders and not self._is_cancelled:
            shares = self._driver.call_each(holders, ChangedRows.next_blocks)
            holders = list(compress(holders, shares))
            for block in chain(*shares):
                self._writer.write_block(self._layout.whole_block(block))
        return not holders


def _is_overgrown(changes: Changes) -> bool:
    first, *later = changes.row_bytes()
    return sum(later) > _GROWTH * first or len(later) >= _MOST_INCREMENTS
