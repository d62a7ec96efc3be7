"""Every change to a pipeline's weights, each whole or not at all, and the way back after a loss.

The history always leads to the last acknowledged state. So there is one cure for a dead worker, a
full disk and an optimizer that raised halfway: load the snapshot, and replay the journal.
"""

import contextlib
import hashlib
import time
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from hetero.errors import CheckpointError, ConflictError, UnavailableError, UserError
from hetero.pipeline.training import Gather, StepGradients, Trainer
from hetero.runtime.driver import Driver
from hetero.runtime.remote_state import RemoteStateDict
from hetero.runtime.runs import Deadline, size_of
from hetero.storage.checkpoint import Checkpoint, Manifest, open_checkpoint, write_checkpoint
from hetero.storage.history import JOURNAL_BYTES, Entry, History, Receipt
from hetero.storage.optimizer_state import parameter_of
from hetero.storage.state_dicts import Source, check_fit, copy
from hetero.storage.tensor_file import TensorFile, bytes_of
from hetero.transport.values import pack
from hetero.worker.setup import PipelineSetup, set_up_again
from hetero.worker.torch_settings import current_settings
from hetero.worker.training_step import TrainingStep
from hetero.worker.weights import Weights

Result = TypeVar("Result")

# A snapshot is also due when the journal would take this long to replay...
_JOURNAL_SECONDS = 3.0
# ...unless that would spend more than a twentieth of the time on snapshots.
_SECONDS_PER_SNAPSHOT_SECOND = 20
_GUESSED_SNAPSHOT_RATE = 200e6  # bytes a second, until one has been timed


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
        self._journal_bytes = 0
        self._journal_seconds = 0.0
        self._journal_settings = current_settings()  # torch's, under which all its steps ran
        self._snapshot_seconds = weight_bytes / _GUESSED_SNAPSHOT_RATE
        driver.supervisor.restore = self._restore

    def open(self) -> None:
        """Bring newly built workers to the history's state, or else to the spec's weights."""
        if self._history.snapshot() is not None or any(True for _ in self._history.entries()):
            self.in_turn(lambda: self._restore(list(self._driver.workers.handles), False))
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

    def weights(self, among: Collection[str] | None = None) -> RemoteStateDict:
        return RemoteStateDict(self._driver, Weights.state_dict, self._groups(among))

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
            would_replay_wrong = self._journal_seconds and settings != self._journal_settings
            if self._unrecorded or self._is_snapshot_due() or would_replay_wrong:
                self._take_snapshot()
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
        saved, wanted = checkpoint.manifest.optimizer, self._optimizer_name()
        if saved and wanted and saved != wanted:
            raise CheckpointError(
                f"the checkpoint in {folder} was trained with {saved}, but the spec says {wanted}; "
                "use another folder, with its weights.safetensors as the spec's weights"
            )

        def load() -> None:
            origin = str(checkpoint.weights.path)
            check_fit(checkpoint.weights.describe(), self.weights().describe(), origin, True)
            with self._replacing_state():
                self._load(checkpoint, None)

        self.in_turn(load)
        return checkpoint.manifest.position

    def write_checkpoint(self, folder: Path, position: dict[str, Any]) -> None:
        """For the holder of a turn."""
        manifest = Manifest(self._spec.name, self.step, self._optimizer_name(), position)
        optimizer_state = RemoteStateDict(
            self._driver, TrainingStep.optimizer_state, self._groups(None)
        )
        write_checkpoint(folder, manifest, self.weights(), optimizer_state)

    def expect_unrecorded_change(self, addresses: Collection[str]) -> None:
        """For the holder of a turn. From now to the next snapshot, these cannot be replaced."""
        if self._journal_seconds:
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
        self._journal_bytes += size_of(pack(batch))
        self._journal_seconds += time.monotonic() - started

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
        with self._driver.dispatcher.paused(self.deadline()), self._undoing():
            self.loads += 1
            yield
            self._take_snapshot()

    def _is_snapshot_due(self) -> bool:
        allowed = max(_JOURNAL_SECONDS, self._snapshot_seconds * _SECONDS_PER_SNAPSHOT_SECOND)
        return self._journal_bytes > JOURNAL_BYTES or self._journal_seconds > allowed

    def _take_snapshot(self) -> None:
        started = time.monotonic()
        if self._unrecorded:
            self._trainer.share_buffers()
        self._history.replace_snapshot(lambda folder: self.write_checkpoint(folder, {}))
        self._snapshot_seconds = time.monotonic() - started
        self._journal_bytes, self._journal_seconds = 0, 0.0
        self._unrecorded.clear()

    def _restore(self, replaced: Collection[str], everything: bool) -> None:
        """`replaced` are newly built. With no journal to replay, the others stay as they are."""
        everything |= any(True for _ in self._history.entries())
        addresses = list(self._driver.workers.handles if everything else replaced)
        for address in self._unrecorded.intersection(addresses):
            raise UnavailableError(
                f"worker '{address}' was lost with weights that were changed outside train_step, "
                "and so are in no snapshot; start again from saved weights"
            )
        folder = self._history.snapshot()
        checkpoint = None if folder is None else open_checkpoint(folder)
        if checkpoint is not None:
            self._load(checkpoint, addresses)
        elif folder is not None:
            raise CheckpointError(f"the snapshot in {folder} is gone")
        else:
            survivors = set(addresses) - set(replaced)
            self._driver.call_each(survivors, set_up_again, self._setup, self._driver.plan)
            self.step = 0
        self._journal_bytes, self._journal_seconds = 0, 0.0
        for entry in self._history.entries():
            started = time.monotonic()
            cut = self._trainer.splitter.cut(entry.batch, entry.micro_batches)
            gather = self._trainer.start(cut, self.step, self._journal_settings, self.deadline())
            self._trainer.commit(gather())
            self._count_step(entry.batch, started)

    def _load(self, checkpoint: Checkpoint, among: Collection[str] | None) -> None:
        groups = self._groups(among)
        copy(checkpoint.weights, self.weights(among))
        state = checkpoint.optimizer_state.describe()
        for group in groups:
            own = self.weights(group).describe()
            infos = {name: info for name, info in state.items() if parameter_of(name) in own}
            self._driver.call_each(group, TrainingStep.make_room_for_state, infos)
        copy(
            checkpoint.optimizer_state,
            RemoteStateDict(self._driver, TrainingStep.staged_state, groups),
        )
        self._driver.call_each(chain(*groups), TrainingStep.install_state)
        self.step = checkpoint.manifest.step

    def _groups(self, among: Collection[str] | None) -> list[list[str]]:
        groups = [
            [address for address in replicas if among is None or address in among]
            for replicas in self._driver.replicas
        ]
        return [group for group in groups if group]

    def _optimizer_name(self) -> str | None:
        return self._spec.optimizer.type if self._spec.optimizer else None

    def deadline(self) -> Deadline:
        """For housekeeping, which must be able to outwait a recovery."""
        return Deadline(max(60.0, self._driver.workers.options.timeout))


def _digest_of(batch: dict[str, Any], micro_batches: int) -> str:
    digest = hashlib.sha256(str(micro_batches).encode())
    for name, value in sorted(batch.items()):
        if isinstance(value, Tensor):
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
