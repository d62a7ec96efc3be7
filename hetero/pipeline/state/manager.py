"""Opening, saving and loading a pipeline's state. A load is whole, or changes nothing."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from hetero.errors import InputError, OtherModelError
from hetero.modules import Blueprint
from hetero.modules.training.optimizers import describe_optimizers
from hetero.pipeline.identity import CODE, MODEL, Identity, bases_in, identity_of_shapes
from hetero.pipeline.setup import PipelineSetup
from hetero.pipeline.state.builds import Builds, digest_of
from hetero.pipeline.state.recovery import Recovery, Replay
from hetero.pipeline.state.snapshots import Snapshots
from hetero.pipeline.state.worker_state import WorkerState
from hetero.runtime.driver import Driver
from hetero.spec import source_of
from hetero.storage.checkpoint import open_checkpoint, saved_manifest
from hetero.storage.history import History
from hetero.storage.state_dicts import ChunkedStateDict, Source, fetch
from hetero.storage.tensor_file import TensorFile, write_tensor_file, writing
from hetero.storage.weight_checks import checksums_of
from hetero.worker.state.module_state import PACKED, ModuleState, is_extra_state
from hetero.worker.state.weights import EXTRA_STATE, Weights


class StateManager:
    """Any thread may call it. Each method waits until nothing else is using the weights."""

    def __init__(
        self, driver: Driver, setup: PipelineSetup, history: History, blueprint: Blueprint
    ) -> None:
        self.workers = WorkerState(driver, blueprint.spec)
        self.snapshots = Snapshots(driver, self.workers, history, blueprint.weight_bytes)
        self._driver = driver
        self._exclusively = driver.supervisor.exclusively
        self._setup = setup
        self._spec = blueprint.spec
        self._history = history
        self._builds = Builds(driver, blueprint, setup)

    @property
    def step(self) -> int:
        return self.workers.step

    @property
    def loads(self) -> int:
        return self.workers.loads

    @property
    def identity(self) -> Identity:
        return self.workers.identity

    def differences_from(self, saved: Identity, kinds: Collection[str]) -> str | None:
        return self.workers.differences_from(saved, kinds)

    def open(self, replay: Replay) -> None:
        """Bring newly built workers to the history's state, or else to the spec's weights."""
        driver, workers, history = self._driver, self.workers, self._history
        recovery = Recovery(driver, self._setup, workers, self._builds, self.snapshots, replay)
        driver.supervisor.restore = recovery.restore

        def load() -> None:
            is_stored, path = history.snapshot() is not None or history.steps(), self._spec.weights
            if not workers.identity:  # else a worker was lost, and this is the second try
                built = self._builds.survey(with_weights=not is_stored and path is None)
                shapes = identity_of_shapes(workers.weights().describe())
                workers.identity = built | shapes | {"start": ""}
            if is_stored and path is None and self._has_only_an_old_build():
                self.snapshots.take_whole()
                history.begin_afresh()
            elif is_stored:
                recovery.resume()
            elif path is not None:
                file = TensorFile(Path(path))
                workers.check_weights(file, str(file.path))
                workers.load_weights(file)
                workers.identity["start"] = digest_of([checksums_of(file)])
                self.snapshots.take_whole()
            elif history.is_durable:
                self.snapshots.take_whole()

        self._exclusively(load)

    def _has_only_an_old_build(self) -> bool:
        """Whether nothing was learned, and the code or a folder may now give other weights."""
        snapshot = self._history.snapshot()
        if not snapshot or self._history.has_learned() or not (saved := saved_manifest(snapshot)):
            return False
        has_folder = any(value.startswith("folder ") for value in self.identity.values())
        return has_folder or bool(self.differences_from(saved.identity, CODE))

    def settle(self) -> None:
        """Leave nothing to replay, so that the next start may have other code or settings."""
        if self.changes_in_inference:
            self._exclusively(self.snapshots.take_whole)
        elif self._history.steps():
            self._exclusively(self.snapshots.empty_journal)

    @property
    def changes_in_inference(self) -> bool:
        """Whether a forward in eval mode has been seen to change a saved buffer."""
        return bool(self._driver.supervisor.changed_by_inference)

    def digest(self, is_untouched: bool = False, joins_shards: bool = True) -> str:
        """Of all weights. If nothing has run since the start, some may be known already."""

        def take() -> str:
            is_as_built = is_untouched and not (self.loads or self.step)
            known = self._builds.initial_checksums() if is_as_built else {}
            unknown = [address for address in self._driver.first_replicas if address not in known]
            taken = self._driver.call_each(unknown, Weights.digest)
            sums = {name: own for share in (*known.values(), *taken) for name, own in share.items()}
            if joins_shards and any(module.shards > 1 for module in self._spec.modules):
                sums = self.workers.layout.whole_checksums(sums, self.workers.weights().describe())
            return digest_of([sums, bases_in(self.identity)])

        return self._exclusively(take)

    def state_dict(self) -> dict[str, Any]:
        """As torch lays it out: tensors, and extra state of any kind."""
        workers = self.workers
        found = self._exclusively(
            lambda: fetch(workers.weights()) | workers.ask_modules(ModuleState.extra_values)
        )
        order = {module.name: number for number, module in enumerate(self._spec.modules)}
        return dict(sorted(found.items(), key=lambda item: order[source_of(item[0])]))

    def save_weights(self, path: Path) -> None:
        draft = Path(f"{path}.draft")

        def save() -> None:
            write_tensor_file(draft, self.workers.saved_weights(), metadata=bases_in(self.identity))
            with writing(draft):  # while still alone, or another thread's draft could be taken
                draft.replace(path)

        self._exclusively(save)

    def save_checkpoint(self, folder: Path, position: dict[str, Any] | None = None) -> None:
        self._exclusively(partial(self.workers.write_checkpoint, folder, position))

    def load_state_dict(self, given: Mapping[str, Any], strict: bool) -> list[str]:
        """Returns the names that the pipeline has a place for."""
        extra = {name: value for name, value in given.items() if name.endswith(f".{EXTRA_STATE}")}
        tensors = {name: value for name, value in given.items() if name not in extra}
        for name, value in tensors.items():
            if not isinstance(value, Tensor):
                raise InputError(f"weight '{name}' is a {type(value).__name__}, not a tensor", name)
        if extra:
            pack = partial(self.workers.ask_modules, ModuleState.packed_extra_state, extra)
            tensors |= self._exclusively(pack)
        taken = [name.removesuffix(PACKED) for name in tensors if is_extra_state(name)]
        for name in extra.keys() - taken if strict else ():
            raise InputError(
                f"the state dict has '{name}', but that module has no extra state", name
            )
        return self.load_weights(ChunkedStateDict(tensors), "the state dict", strict) + taken

    def load_weights(self, source: Source, origin: str, strict: bool = True) -> list[str]:
        """Returns the names of all the pipeline's weights."""

        def load() -> list[str]:
            self.workers.check_weights(source, origin, strict)
            with self._replacing_state():
                self.workers.load_weights(source)
            return list(self.workers.weights().describe())

        return self._exclusively(load)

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
            self.workers.check_fit(checkpoint.weights, str(checkpoint.weights.path))
            if found := self.differences_from(manifest.identity, MODEL):
                raise of_another_model(folder, found)
            with self._replacing_state():
                self.workers.load(checkpoint)
                self.workers.go_to(manifest.step, checkpoint)
                if not keeps_start:
                    self.workers.take_start_from(manifest.identity)

        self._exclusively(load)
        return manifest.position

    def go_on_from(self, other: "StateManager", folder: Path) -> None:
        """Take its weights, optimizer state, step and keys, by way of an empty folder."""
        other.save_checkpoint(folder)
        self.load_checkpoint(folder, keeps_start=True)
        self._history.add_receipts(other._history.receipts())

    @contextlib.contextmanager
    def _replacing_state(self) -> Iterator[None]:
        """Around a change that no journal entry can describe."""
        supervisor = self._driver.supervisor
        if self.snapshots.unrecorded:
            self.snapshots.take_whole()
        self.snapshots.cancel()
        with self._driver.dispatcher.paused(supervisor.long_deadline()):
            try:
                self.workers.loads += 1
                yield
                self.snapshots.take_whole()
            except BaseException:
                supervisor.undo()
                raise


def of_another_model(folder: object, difference: str) -> OtherModelError:
    return OtherModelError(
        f"the checkpoint in {folder} is another model's: {difference} changed since it was saved; "
        "undo that, or use another folder, with its weights.safetensors as the spec's weights"
    )


def digest_of_file(path: str | None) -> str:
    """What `start` would be, in the identity of a pipeline that begins with these weights."""
    return "" if path is None else digest_of([checksums_of(TensorFile(Path(path)))])
