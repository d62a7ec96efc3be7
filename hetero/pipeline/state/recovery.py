"""Brings workers to the last acknowledged state: load the snapshot, and replay the journal.

That is the one cure for a dead worker, a full disk and an optimizer that raised halfway, and also
how a server goes on from its state folder.
"""

from collections.abc import Callable, Collection, Iterable

from hetero.errors import CheckpointError, OtherModelError, UnavailableError
from hetero.pipeline.identity import CODE, MODEL, Identity
from hetero.pipeline.setup import PipelineSetup, set_up_again
from hetero.pipeline.state.builds import Builds
from hetero.pipeline.state.snapshots import Cost, Snapshots
from hetero.pipeline.state.worker_state import WorkerState
from hetero.runtime.driver import Driver
from hetero.storage.checkpoint import Checkpoint
from hetero.storage.history import Entry
from hetero.storage.row_changes import SavedChanges
from hetero.worker.state.module_state import ModuleState

Replay = Callable[[Iterable[Entry]], None]


class Recovery:
    def __init__(
        self,
        driver: Driver,
        setup: PipelineSetup,
        workers: WorkerState,
        builds: Builds,
        snapshots: Snapshots,
        replay: Replay,
    ) -> None:
        self._driver = driver
        self._setup = setup
        self._workers = workers
        self._builds = builds
        self._snapshots = snapshots
        self._history = snapshots.history
        self._replay = replay

    def resume(self) -> None:
        """At the start, from a history that another process wrote."""
        base, changes, step = self._snapshots.open()
        if base is not None:
            self._adopt(base.manifest.identity, step)
        self._load_and_replay(base, changes, step, self._driver.workers.addresses)

    def restore(self, replaced: Collection[str], everything: bool) -> None:
        """`replaced` are newly built. With no journal to replay, the others stay as they are."""
        self._snapshots.cancel()
        driver = self._driver
        addresses = driver.workers.addresses if everything or self._history.steps() else replaced
        self._check_recorded(addresses)
        base, changes, step = self._snapshots.open()
        built, survivors = set(replaced), set(addresses) - set(replaced)
        if base is None or any(driver.call_each(survivors, ModuleState.has_changed)):
            driver.call_each(survivors, set_up_again, self._setup, driver.plan)
            built |= survivors
        self._builds.check(built, with_weights=base is None)
        self._load_and_replay(base, changes, step, addresses)

    def _load_and_replay(
        self,
        base: Checkpoint | None,
        changes: SavedChanges | None,
        step: int,
        addresses: Collection[str],
    ) -> None:
        if base is not None:
            weights = (changes or base).weights
            self._workers.check_fit(weights, "its snapshot", strict=changes is None)
        if base or changes:
            self._workers.load(base, changes, addresses)
        self._workers.go_to(step, changes or base)
        self._snapshots.journal = Cost()
        self._replay(self._history.entries(after=step))

    def _check_recorded(self, addresses: Collection[str]) -> None:
        for address in self._snapshots.unrecorded.intersection(addresses):
            raise UnavailableError(
                f"worker '{address}' was lost with weights that were changed outside train_step, "
                "and so are in no snapshot; start again from saved weights"
            )
        for address in self._driver.supervisor.changed_by_inference.intersection(addresses):
            raise UnavailableError(
                f"worker '{address}' must be rebuilt, but its modules change saved buffers or "
                "extra state in eval mode, which cannot be repeated; start again from saved weights"
            )

    def _adopt(self, saved: Identity, saved_step: int) -> None:
        if found := self._workers.differences_from(saved, (*MODEL, "seed")):
            raise OtherModelError(f"its stored weights are another model's: {found} changed")
        steps = sum(step > saved_step for step in self._history.steps())
        if steps and (found := self._workers.differences_from(saved, CODE)):
            raise CheckpointError(
                f"{found} changed, and the last {steps} step(s) would have to be repeated with it, "
                "since the server did not stop cleanly; undo the change, start the server and stop "
                "it, and then make the change again"
            )
        self._workers.take_start_from(saved)
        self._snapshots.is_outdated = saved != self._workers.identity
