"""Every change to a pipeline's weights, each whole or not at all, and the way back after a loss.

The history always leads to the last acknowledged state. So there is one cure for a dead worker, a
full disk and an optimizer that raised halfway: load the snapshot, and replay the journal.
"""

import contextlib
import hashlib
import time
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from hetero.adapters import ragged
from hetero.data.batches import size_in_bytes
from hetero.errors import (
    CheckpointError,
    ConflictError,
    OtherModelError,
    UnavailableError,
    UserError,
)
from hetero.modules import Blueprint
from hetero.modules.training.optimizers import describe_optimizers
from hetero.pipeline.identity import (
    CODE,
    MODEL,
    Identity,
    differences_of_models,
    identity_of_shapes,
)
from hetero.pipeline.setup import PipelineSetup, set_up_again
from hetero.pipeline.state.builds import Builds, digest_of
from hetero.pipeline.state.snapshots import Snapshots
from hetero.pipeline.state.worker_state import WorkerState
from hetero.pipeline.training.replay import replay
from hetero.pipeline.training.step import Gather, StepGradients, Trainer
from hetero.runtime.driver import Driver
from hetero.runtime.runs import Deadline
from hetero.storage.checkpoint import Checkpoint, Manifest, open_checkpoint, write_checkpoint
from hetero.storage.history import Entry, History, Receipt
from hetero.storage.incoming import Finite, Summed, read_through
from hetero.storage.row_changes import SavedChanges, read_changes
from hetero.storage.state_dicts import Source, check_fit, copy
from hetero.storage.tensor_file import TensorFile, bytes_of
from hetero.worker.state.module_state import ModuleState, is_extra_state
from hetero.worker.state.weights import Weights
from hetero.worker.torch_settings import current_settings

Result = TypeVar("Result")


class StateManager:
    def __init__(
        self,
        driver: Driver,
        setup: PipelineSetup,
        trainer: Trainer,
        history: History,
        blueprint: Blueprint,
    ) -> None:
        self.step = 0
        self.loads = 0  # how often the weights were replaced by others, since they were opened
        self.identity: Identity = {}
        self.workers = WorkerState(driver, blueprint.spec, trainer.replicas)
        self.layout = self.workers.layout
        self._driver = driver
        self._setup = setup
        self._spec = blueprint.spec
        self._trainer = trainer
        self._history = history
        self._builds = Builds(driver, blueprint, setup)
        self._unrecorded: set[str] = set()  # addresses whose state the history does not lead to
        self._snapshots = Snapshots(driver, self.workers, history, blueprint.weight_bytes)
        self._has_base = False  # a whole snapshot, so the seed's weights will not do
        self._is_base_outdated = False  # it has another identity, so no journal may follow it
        self._journal_settings = current_settings()  # torch's, under which all its steps ran
        driver.supervisor.restore = self._restore

    def open(self) -> None:
        """Bring newly built workers to the history's state, or else to the spec's weights."""
        self.in_turn(self._open)

    def _open(self) -> None:
        is_stored = self._history.snapshot() is not None or self._has_entries()
        if not self.identity:
            identity = self._builds.survey(not is_stored and self._spec.weights is None)
            shapes = identity_of_shapes(self.workers.weights().describe())
            self.identity = identity | shapes | {"start": ""}
        if is_stored:
            self._restore(self._driver.workers.addresses, False, is_opening=True)
        elif self._spec.weights is not None:
            path = Path(self._spec.weights)
            source = Summed(TensorFile(path))
            self._copy_in(self._checked(source, str(path), strict=True))
            self.identity["start"] = digest_of([source.checksums])
            self._take_snapshot()
        elif self._history.is_durable:
            self._take_snapshot()

    def in_turn(
        self,
        action: Callable[[], Result],
        deadline: Deadline | None = None,
        may_repeat: bool = True,
    ) -> Result:
        return self._driver.supervisor.in_turn(action, deadline or self.deadline(), may_repeat)

    def close(self) -> None:
        self._snapshots.cancel()

    def settle(self) -> None:
        """Leave nothing to replay, so that the next start may have other code or settings."""
        if self._has_entries():
            self.in_turn(lambda: self._snapshots.take_now(self.step, self._take_snapshot))

    def digest(self, is_untouched: bool = False) -> str:
        """Of all weights. If nothing has run since the start, some may be known already."""

        def take() -> str:
            firsts = [replicas[0] for replicas in self._driver.replicas]
            may_be_known = is_untouched and not (self.loads or self.step)
            known = {e: self._builds.initial_checksums(e) for e in firsts if may_be_known}
            unknown = [each for each in firsts if known.get(each) is None]
            found = self._driver.call_each(unknown, Weights.digest)
            return digest_of([*filter(None, known.values()), *found])

        return self.in_turn(take)

    def train_step(
        self,
        batch: dict[str, Any],
        asked: int,
        key: str | None,
        deadline: Deadline,
        micro_batches: int,
        note: str | None,
    ) -> dict[str, Any]:
        """The `note` says why `micro_batches` is not the number that was `asked` for."""
        settings = current_settings()
        cut = self._trainer.splitter.cut(batch, micro_batches)
        digest = "" if key is None else _digest_of(batch, asked)

        def step() -> dict[str, Any]:
            if key is not None and (receipt := self._history.receipt(key)) is not None:
                return _result_of(receipt, digest)
            has_journal = self._snapshots.journal.seconds > 0
            has_other_settings = has_journal and settings != self._journal_settings
            if self._unrecorded or has_other_settings or self._is_base_outdated:
                self._take_snapshot()  # or a replay would go wrong
            self._snapshots.take_if_due(self.step, self._take_snapshot)
            self._journal_settings = settings
            started = time.monotonic()
            with self._driver.dispatcher.paused(deadline):
                with self._undoing():
                    gather = self._trainer.start(cut, self.step, settings, deadline)
                    kept = self._history.keep(batch)  # while the workers compute
                gathered = self._gather(gather)
                result: dict[str, Any] = {
                    "loss": gathered.loss,
                    "step": self.step + 1,
                    "terms": gathered.terms,
                    "grad_norm": gathered.gradient_norm,
                }
                if note:
                    result["note"] = note
                receipt = None if key is None else Receipt(key, digest, result)
                outcome = gathered.loss, gathered.gradient_norm
                with self._undoing():
                    self._trainer.commit(gathered)
                    self._history.append(
                        Entry(self.step + 1, kept, micro_batches, receipt, outcome)
                    )
                    self._count_step(batch, started)
            return dict(result)

        return self.in_turn(step, deadline)

    def load_weights(self, source: Source, origin: str, strict: bool = True) -> list[str]:
        """Returns the names of all the pipeline's weights."""

        def load() -> list[str]:
            read_through(self._checked(source, origin, strict))
            with self._replacing_state():
                self._copy_in(source)
            return list(self.workers.weights().describe())

        return self.in_turn(load)

    def load_checkpoint(self, folder: Path, keeps_start: bool = False) -> dict[str, Any] | None:
        checkpoint = open_checkpoint(folder)
        if checkpoint is None:
            return None
        manifest = checkpoint.manifest
        saved, wanted = manifest.optimizer, describe_optimizers(self._spec)
        if saved and wanted and saved != wanted:
            raise OtherModelError(
                f"the checkpoint in {folder} was trained with {saved}, but the spec says {wanted}; "
                "use another folder, with its weights.safetensors as the spec's weights"
            )

        def load() -> None:
            self._check_fit(checkpoint.weights, str(checkpoint.weights.path), strict=True)
            if found := self.differences_from(manifest.identity, MODEL):
                raise of_another_model(folder, found)
            with self._replacing_state():
                self.workers.load(checkpoint, None, None)
                self.step = manifest.step
                self._take_start_of(self.identity if keeps_start else manifest.identity)

        self.in_turn(load)
        return manifest.position

    def write_checkpoint(self, folder: Path, position: dict[str, Any]) -> None:
        """For the holder of a turn."""
        optimizers, workers = describe_optimizers(self._spec), self.workers
        manifest = Manifest(self._spec.name, self.step, optimizers, position, {}, self.identity)
        write_checkpoint(folder, manifest, workers.saved_weights(), workers.optimizer_state())

    def go_on_from(self, other: "StateManager", folder: Path) -> None:
        """Take its weights, optimizer state, step and keys, by way of an empty folder."""
        other.in_turn(partial(other.write_checkpoint, folder, {}))
        self.load_checkpoint(folder, keeps_start=True)
        self._history.add_receipts(other._history.receipts())

    def differences_from(self, saved: Identity, kinds: Collection[str]) -> str | None:
        return differences_of_models(saved, self.identity, self._spec, kinds)

    def expect_unrecorded_change(self, addresses: Collection[str]) -> None:
        """For the holder of a turn. From now to the next snapshot, these cannot be replaced."""
        if self._snapshots.journal.seconds > 0:
            self._take_snapshot()  # so that replacing another worker needs no replay
        self._unrecorded.update(addresses)

    def is_unrecorded(self, addresses: Collection[str]) -> bool:
        return self._unrecorded.issuperset(addresses)

    def _gather(self, gather: Gather) -> StepGradients:
        """A plain refusal is cheap to take back. Anything else needs the history."""
        assert self._spec.optimizer is not None
        with self._undoing():
            try:
                return gather()
            except UserError as error:
                has_updated = self._spec.optimizer.update_during_backward
                if has_updated or self._driver.workers.lost or not self._trainer.abandon():
                    raise
                refusal = error
        raise refusal

    def _count_step(self, batch: dict[str, Any], started: float) -> None:
        self.step += 1
        self._snapshots.count_step(size_in_bytes(batch), time.monotonic() - started)

    @contextlib.contextmanager
    def _undoing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._driver.supervisor.undo()
            raise

    @contextlib.contextmanager
    def _replacing_state(self) -> Iterator[None]:
        """Around a change that no journal entry can describe."""
        if self._unrecorded:
            self._take_snapshot()
        self._snapshots.cancel()
        with self._driver.dispatcher.paused(self.deadline()), self._undoing():
            self.loads += 1
            yield
            self._take_snapshot()

    def _take_snapshot(self) -> None:
        if self._unrecorded:
            self._trainer.replicas.share_buffers()
        self._snapshots.take_whole(lambda folder: self.write_checkpoint(folder, {}))
        self._has_base, self._is_base_outdated = True, False
        self._unrecorded.clear()

    def _restore(
        self, replaced: Collection[str], everything: bool, is_opening: bool = False
    ) -> None:
        """`replaced` are newly built. With no journal to replay, the others stay as they are."""
        self._snapshots.cancel()
        driver = self._driver
        addresses = list(
            driver.workers.addresses if everything or self._has_entries() else replaced
        )
        for address in self._unrecorded.intersection(addresses):
            raise UnavailableError(
                f"worker '{address}' was lost with weights that were changed outside train_step, "
                "and so are in no snapshot; start again from saved weights"
            )
        for address in driver.supervisor.changed_by_inference.intersection(addresses):
            raise UnavailableError(
                f"worker '{address}' must be rebuilt, but its modules change saved buffers or "
                "extra state in eval mode, which cannot be repeated; start again from saved weights"
            )
        base, changes = self._open_snapshot()
        self.step = changes.changes.step if changes else base.manifest.step if base else 0
        if is_opening and base is not None:
            self._take_up(base)
        survivors = set(addresses) - set(replaced)
        if base is None or any(driver.call_each(survivors, ModuleState.has_changed)):
            driver.call_each(survivors, set_up_again, self._setup, driver.plan)
        else:
            survivors = set()
        if not is_opening:
            self._builds.check({*replaced, *survivors}, with_weights=base is None)
        if base is not None:
            self._check_fit((changes or base).weights, "its snapshot", strict=changes is None)
        if base or changes:
            self.workers.load(base, changes, addresses)
        self._snapshots.start_afresh()
        entries = (each for each in self._history.entries() if each.step > self.step)
        settings = self._journal_settings
        for entry, started in replay(entries, driver, self._trainer, settings, self.deadline):
            self._count_step(entry.batch, started)

    def _take_up(self, base: Checkpoint) -> None:
        """A snapshot that another process wrote."""
        saved = base.manifest.identity
        if found := self.differences_from(saved, (*MODEL, "seed")):
            raise OtherModelError(f"its stored weights are another model's: {found} changed")
        steps = sum(each.step > self.step for each in self._history.entries())
        if steps and (found := self.differences_from(saved, CODE)):
            raise CheckpointError(
                f"{found} changed, and the last {steps} step(s) would have to be repeated with it, "
                "since the server did not stop cleanly; undo the change, start the server and stop "
                "it, and then make the change again"
            )
        self._take_start_of(saved)
        self._is_base_outdated = saved != self.identity

    def _take_start_of(self, saved: Identity) -> None:
        own = {key: each for key, each in self.identity.items() if key != "start"}
        self.identity = own | {key: saved[key] for key in saved.keys() & {"start"}}

    def _has_entries(self) -> bool:
        return any(True for _ in self._history.entries())

    def _check_fit(self, source: Source, origin: str, strict: bool) -> None:
        """A file need not have extra state, for which safetensors has no place of its own."""
        given, held = source.describe(), self.workers.weights().describe()
        check_fit({k: v for k, v in given.items() if not is_extra_state(k)}, held, origin, strict)

    def _checked(self, source: Source, origin: str, strict: bool) -> Source:
        self._check_fit(source, origin, strict)
        return Finite(source, self.workers.weights(), cache(self.workers.buffer_names), origin)

    def _copy_in(self, source: Source) -> None:
        copy(source, self.workers.weights())
        self.workers.load_module_state([source], None)

    def _open_snapshot(self) -> tuple[Checkpoint | None, SavedChanges | None]:
        folder = self._history.snapshot()
        if folder is None:
            return None, None
        base, changes = open_checkpoint(folder), read_changes(folder)
        lacks_base = base is None and (self._has_base or self._history.is_durable)
        saved = changes.step if changes else base.manifest.step if base else 0
        first = next((entry.step for entry in self._history.entries()), 0)
        if lacks_base or max(first - 1, self._snapshots.forgotten_steps) > saved:
            raise CheckpointError(f"the snapshot in {folder} is gone")
        return base, SavedChanges(folder, changes) if changes else None

    def deadline(self) -> Deadline:
        """For housekeeping, which must be able to outwait a recovery."""
        return Deadline(max(60.0, self._driver.workers.options.timeout))


def of_another_model(folder: Path, difference: str) -> OtherModelError:
    return OtherModelError(
        f"the checkpoint in {folder} is another model's: {difference} changed since it was saved; "
        "undo that, or use another folder, with its weights.safetensors as the spec's weights"
    )


def digest_of_file(path: str | None) -> str:
    """What `start` would be, in the identity of a pipeline that begins with these weights."""
    if path is None:
        return ""
    read_through(source := Summed(TensorFile(Path(path))))
    return digest_of([source.checksums])


def _digest_of(batch: dict[str, Any], micro_batches: int) -> str:
    digest = hashlib.sha256(str(micro_batches).encode())
    for name, value in sorted(batch.items()):
        if ragged.is_jagged(value):
            for part in ragged.parts_of(value):
                digest.update(bytes_of(part))
        elif isinstance(value, Tensor):
            digest.update(repr((name, value.dtype, tuple(value.shape))).encode())
            digest.update(bytes_of(value))
        else:
            digest.update(repr((name, value)).encode())
    return digest.hexdigest()


def _result_of(receipt: Receipt, digest: str) -> dict[str, Any]:
    if receipt.digest != digest:
        raise ConflictError(
            f"the idempotency key '{receipt.key}' was used for another batch; give each its own"
        )
    return dict(receipt.result)
