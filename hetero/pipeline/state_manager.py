"""Every change to a pipeline's weights, each whole or not at all, and the way back after a loss.

The history always leads to the last acknowledged state. So there is one cure for a dead worker, a
full disk and an optimizer that raised halfway: load the snapshot, and replay the journal.
"""

import contextlib
import hashlib
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from hetero.adapters import ragged
from hetero.errors import CheckpointError, ConflictError, UnavailableError, UserError
from hetero.modules.optimizers import describe_optimizers
from hetero.pipeline.setup import PipelineSetup, set_up_again
from hetero.pipeline.snapshots import Snapshots
from hetero.pipeline.training import Gather, StepGradients, Trainer
from hetero.pipeline.worker_state import WorkerState
from hetero.runtime.driver import Driver
from hetero.runtime.runs import Deadline, size_of
from hetero.storage.checkpoint import Checkpoint, Manifest, open_checkpoint, write_checkpoint
from hetero.storage.history import Entry, History, Receipt
from hetero.storage.row_changes import SavedChanges, read_changes
from hetero.storage.sharded import WholeStateDict
from hetero.storage.state_dicts import Source, check_fit, copy
from hetero.storage.tensor_file import TensorFile, bytes_of
from hetero.transport.values import pack
from hetero.worker.torch_settings import current_settings

Result = TypeVar("Result")


class StateManager:
    def __init__(
        self,
        driver: Driver,
        setup: PipelineSetup,
        trainer: Trainer,
        history: History,
        weight_bytes: int,
    ) -> None:
        self.step = 0
        self.loads = 0  # how often the weights were replaced by others
        self._driver = driver
        self._setup = setup
        self._spec = setup.spec
        self._trainer = trainer
        self._history = history
        self._unrecorded: set[str] = set()  # addresses whose state the history does not lead to
        self._workers = WorkerState(driver, self._spec)
        self._snapshots = Snapshots(driver, self._workers, history, weight_bytes)
        self._has_base = False  # a whole snapshot, so the seed's weights will not do
        self.layout = self._workers.layout
        self._journal_settings = current_settings()  # torch's, under which all its steps ran
        driver.supervisor.restore = self._restore

    def open(self) -> None:
        """Bring newly built workers to the history's state, or else to the spec's weights."""
        if self._history.snapshot() is not None or any(True for _ in self._history.entries()):
            self.in_turn(lambda: self._restore(self._driver.workers.addresses, False))
        elif self._spec.weights is not None:
            path = Path(self._spec.weights)
            self.load_weights(TensorFile(path), str(path))
        elif self._history.is_durable:
            self.in_turn(self._take_snapshot)

    def in_turn(
        self,
        action: Callable[[], Result],
        deadline: Deadline | None = None,
        may_repeat: bool = True,
    ) -> Result:
        return self._driver.supervisor.in_turn(action, deadline or self.deadline(), may_repeat)

    def close(self) -> None:
        self._snapshots.cancel()

    def weights(self) -> WholeStateDict:
        return self._workers.weights()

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
            if self._unrecorded or (has_journal and settings != self._journal_settings):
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
                with self._undoing():
                    self._trainer.commit(gathered)
                    self._history.append(Entry(self.step + 1, kept, micro_batches, receipt))
                    self._count_step(batch, started)
            return dict(result)

        return self.in_turn(step, deadline)

    def load_weights(self, source: Source, origin: str, strict: bool = True) -> list[str]:
        """Returns the names of all the pipeline's weights."""

        def load() -> list[str]:
            target = self.weights()
            check_fit(source.describe(), target.describe(), origin, strict)
            with self._replacing_state():
                copy(source, target)
            return list(target.describe())

        return self.in_turn(load)

    def load_checkpoint(self, folder: Path) -> dict[str, Any] | None:
        checkpoint = open_checkpoint(folder)
        if checkpoint is None:
            return None
        saved, wanted = checkpoint.manifest.optimizer, describe_optimizers(self._spec)
        if saved and wanted and saved != wanted:
            raise CheckpointError(
                f"the checkpoint in {folder} was trained with {saved}, but the spec says {wanted}; "
                "use another folder, with its weights.safetensors as the spec's weights"
            )

        def load() -> None:
            origin = str(checkpoint.weights.path)
            check_fit(checkpoint.weights.describe(), self.weights().describe(), origin, True)
            with self._replacing_state():
                self._workers.load(checkpoint, None, None)
                self.step = checkpoint.manifest.step

        self.in_turn(load)
        return checkpoint.manifest.position

    def write_checkpoint(self, folder: Path, position: dict[str, Any]) -> None:
        """For the holder of a turn."""
        manifest = Manifest(self._spec.name, self.step, describe_optimizers(self._spec), position)
        write_checkpoint(folder, manifest, self.weights(), self._workers.optimizer_state())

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
                if self._spec.optimizer.update_during_backward or self._driver.workers.lost:
                    raise
                self._trainer.abandon()
                refusal = error
        raise refusal

    def _count_step(self, batch: dict[str, Any], started: float) -> None:
        self.step += 1
        self._snapshots.count_step(size_of(pack(batch)), time.monotonic() - started)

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
            self._trainer.share_buffers()
        self._snapshots.take_whole(lambda folder: self.write_checkpoint(folder, {}))
        self._has_base = True
        self._unrecorded.clear()

    def _restore(self, replaced: Collection[str], everything: bool) -> None:
        """`replaced` are newly built. With no journal to replay, the others stay as they are."""
        self._snapshots.cancel()
        everything |= any(True for _ in self._history.entries())
        addresses = list(self._driver.workers.addresses if everything else replaced)
        for address in self._unrecorded.intersection(addresses):
            raise UnavailableError(
                f"worker '{address}' was lost with weights that were changed outside train_step, "
                "and so are in no snapshot; start again from saved weights"
            )
        base, changes = self._open_snapshot()
        if base is None:
            survivors = set(addresses) - set(replaced)
            self._driver.call_each(survivors, set_up_again, self._setup, self._driver.plan)
        if base or changes:
            self._workers.load(base, changes, addresses)
        self.step = changes.changes.step if changes else base.manifest.step if base else 0
        self._snapshots.start_afresh()
        for entry in (each for each in self._history.entries() if each.step > self.step):
            started = time.monotonic()
            cut = self._trainer.splitter.cut(entry.batch, entry.micro_batches)
            gather = self._trainer.start(cut, self.step, self._journal_settings, self.deadline())
            self._trainer.commit(gather())
            self._count_step(entry.batch, started)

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
