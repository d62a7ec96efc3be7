"""A loop of training: epochs over a data set, saved as it goes, resumed where it was saved."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from hetero.data.batches import count_rows
from hetero.data.writing import write_atomically
from hetero.errors import CheckpointError, HeteroError, UserError
from hetero.jobs.curves import CURVES, draw_curves
from hetero.jobs.epochs import Epochs
from hetero.jobs.loss_history import LOSS_HISTORY, LossHistory
from hetero.jobs.training_data import TrainingData
from hetero.jobs.validation import BEST_WEIGHTS, VALIDATION_HISTORY, Validation
from hetero.modules import Blueprint
from hetero.pipeline.identity import (
    CODE,
    MODEL,
    differences_of_models,
    identity_of_code,
    identity_of_spec,
    pinned,
)
from hetero.pipeline.pipeline import Pipeline
from hetero.pipeline.state.manager import digest_of_file, of_another_model
from hetero.spec import PipelineSpec, source_of
from hetero.storage.checkpoint import MANIFEST, OPTIMIZER, WEIGHTS, Checkpoint, open_checkpoint
from hetero.storage.state_dicts import check_fit
from hetero.storage.stored_folder import StoredFolder
from hetero.worker.state.module_state import is_extra_state
from hetero.worker.state.weights import Weights

FILES = (WEIGHTS, OPTIMIZER, LOSS_HISTORY, CURVES, VALIDATION_HISTORY, BEST_WEIGHTS, MANIFEST)

# Unless told how often, save after each epoch and each minute...
_SECONDS_BETWEEN_SAVES = 60.0
# ...but spend no more than a twentieth of the time on it.
_SECONDS_PER_SAVING_SECOND = 20


class TrainLoop:
    """Reads and checks what the folder holds, and starts no actor. The caller locks the folder."""

    def __init__(
        self,
        spec: PipelineSpec,
        data: Epochs,
        epochs: int,
        folder: Path,
        held_out: TrainingData | None = None,
        patience: int | None = None,
        stored: StoredFolder | None = None,
    ) -> None:
        """With `stored`, the folder is its local copy."""
        checkpoint = open_checkpoint(folder)
        self.data = data
        self.epochs = epochs
        self.patience = patience
        self.folder = folder
        self._stored = stored
        self.is_resumed = checkpoint is not None
        self.spec, self._saved = spec, checkpoint.manifest.identity if checkpoint else {}
        if checkpoint:  # which replaces the weights that the loop began with; they may be gone
            self.spec = pinned(spec, self._saved).model_copy(update={"weights": None})
        self.position = data.resume(checkpoint.manifest.position if checkpoint else {}, folder)
        self.step = checkpoint.manifest.step if checkpoint else 0
        size = data.order.batch_size
        self.validation = Validation(held_out, size, folder, self.step) if held_out else None
        self.history = LossHistory(folder, spec.loss, self.step)
        if checkpoint:
            _check_is_same_work(spec, checkpoint, folder, self.is_finished)
        self._first_step = self.step
        self._saved_at = time.monotonic()
        self._saving_seconds = 0.0

    @property
    def is_finished(self) -> bool:
        return self.position.epoch >= self.epochs or self.has_stopped_early

    @property
    def has_stopped_early(self) -> bool:
        if self.validation is None or self.patience is None or self.position.epoch >= self.epochs:
            return False
        return self.validation.since_best(self.history.idle_epochs) >= self.patience

    @property
    def owes_validation(self) -> bool:
        """Whether the checkpoint is at the end of an epoch that has not been validated."""
        is_at_end = self.position.epoch > 0 and not self.position.batch
        return self.validation is not None and is_at_end and not self.validation.has_seen(self.step)

    @property
    def current_epoch(self) -> int:
        """The epoch of the latest step, counted from 1."""
        return self.position.epoch + bool(self.position.batch)

    def changes_in(self, pipeline: Pipeline) -> str | None:
        """What has been edited since the checkpoint, and yet leaves it the same model's."""
        return pipeline.state_manager.differences_from(self._saved, CODE)

    def train(
        self,
        pipeline: Pipeline,
        micro_batches: int,
        save_every: int | None,
        after_step: Callable[[], None],
        should_stop: Callable[[], bool],
    ) -> None:
        """To the end, or until told to stop. An error leaves the last checkpoint as it was."""
        pipeline.load_checkpoint(self.folder)
        with self.history.appending():
            if self.owes_validation:
                self._validate(pipeline)
                self._publish()
            if self.is_finished:
                return
            for batch, after in self.data.batches(self.position, self.epochs):
                self._train_on(pipeline, batch, micro_batches)
                self.position = after
                is_best = not after.batch and self._validate(pipeline)
                after_step()
                is_last = self.is_finished or should_stop()
                if is_last or is_best or self._is_save_due(save_every):
                    self._save(pipeline)
                if is_last:
                    return

    def summary(self) -> dict[str, Any]:
        loss, terms = self.history.epoch_means()
        folder = self._stored.url if self._stored else self.folder
        return {
            "pipeline": self.spec.name,
            "finished": self.is_finished,
            **({"stopped_early": self.has_stopped_early} if self.patience else {}),
            "epochs": self.position.epoch,
            "step": self.step,
            "new_steps": self.step - self._first_step,
            **({"skipped_steps": skipped} if (skipped := self.history.skipped_steps) else {}),
            "loss": loss,
            "terms": terms,
            "weights": str(folder / WEIGHTS),
            "history": str(folder / LOSS_HISTORY),
            **(self.validation.summary(folder) if self.validation else {}),
        }

    def _train_on(self, pipeline: Pipeline, batch: dict[str, Any], micro_batches: int) -> None:
        epoch = self.position.epoch + 1
        try:
            result = pipeline.train_step(batch, micro_batches)
        except HeteroError as error:
            place = f"epoch {epoch}, batch {self.position.batch + 1}"
            raise error.reworded(f"{place}: {error}") from None
        self.step = result["step"]
        self.history.append(epoch, count_rows(batch), result)

    def _validate(self, pipeline: Pipeline) -> bool:
        """True if it kept these weights as the best. A failure costs no training."""
        try:
            return self.validation is not None and self.validation.run(
                pipeline, self.position.epoch
            )
        except UserError:
            self._save(pipeline)
            raise

    def _save(self, pipeline: Pipeline) -> None:
        started = time.monotonic()
        self.history.flush_to_disk()
        pipeline.save_checkpoint(self.folder, msgspec.to_builtins(self.position))
        self._publish()
        self._saved_at = time.monotonic()
        self._saving_seconds = self._saved_at - started

    def _publish(self) -> None:
        """Draws the curves, and uploads all if the folder stands for one in a store."""
        curves = self.validation.curves() if self.validation else {}
        drawing = draw_curves(self.spec.name, self.history.curve.points(), curves)
        write_atomically(self.folder / CURVES, drawing.encode())
        if self._stored is not None:
            self._stored.upload()

    def _is_save_due(self, save_every: int | None) -> bool:
        if save_every is not None:
            return self.step % save_every == 0
        interval = _SECONDS_BETWEEN_SAVES if self.position.batch else 0.0
        affordable = self._saving_seconds * _SECONDS_PER_SAVING_SECOND
        return time.monotonic() - self._saved_at >= max(interval, affordable)


def _check_is_same_work(
    spec: PipelineSpec, checkpoint: Checkpoint, folder: Path, is_finished: bool
) -> None:
    """As far as can be told with no worker. A pipeline that loads the checkpoint tells the rest."""
    saved, own = checkpoint.manifest.identity, identity_of_spec(spec)
    if is_finished:
        _check_shapes(spec, checkpoint)
    start = Path(spec.weights).resolve() if spec.weights else None
    if "start" in saved and start and start.exists() and start.parent != folder.resolve():
        own["start"] = digest_of_file(spec.weights)
    if found := differences_of_models(saved, own, spec, (*MODEL, "start")):
        raise of_another_model(folder, found)
    if is_finished and (found := differences_of_models(saved, identity_of_code(spec), spec, CODE)):
        raise CheckpointError(
            f"{found} changed since the training in {folder} ended, so its results are those of "
            "the old code; raise --epochs to go on from them, or use another folder"
        )


def _check_shapes(spec: PipelineSpec, checkpoint: Checkpoint) -> None:
    known = Blueprint(spec).modules
    unknown = {module.name for module in spec.modules} - known.keys()
    saved = checkpoint.weights.describe()
    comparable = {
        name: info
        for name, info in saved.items()
        if source_of(name) not in unknown and not is_extra_state(name)
    }
    check_fit(
        comparable, Weights(known).state_dict().describe(), str(checkpoint.weights.path), True
    )
