"""What a pipeline's workers hold now: reading it, and writing over it."""

from collections.abc import Callable, Collection, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from hetero.modules.training.optimizers import describe_optimizers
from hetero.pipeline.identity import Identity, bases_in, check_same_bases, differences_of_models
from hetero.pipeline.state.loss_scale import LossScale
from hetero.pipeline.state.replicas import Replicas
from hetero.runtime.driver import Driver
from hetero.runtime.remote_state import RemoteStateDict
from hetero.spec import PipelineSpec
from hetero.storage.checkpoint import Checkpoint, Manifest, write_checkpoint
from hetero.storage.row_changes import ROWS, SavedChanges
from hetero.storage.sharded import ShardLayout, WholeStateDict
from hetero.storage.state_dicts import (
    ChunkedStateDict,
    Joined,
    Source,
    Without,
    check_fit,
    copy,
    fetch,
)
from hetero.storage.tensor_file import TensorFile
from hetero.storage.weight_checks import check_finite
from hetero.worker.state.changed_rows import ChangedRows
from hetero.worker.state.module_state import ModuleState, is_extra_state, is_module_state
from hetero.worker.state.weights import Weights
from hetero.worker.training.optimizers import Optimizers
from hetero.worker.training.step import TrainingStep


class WorkerState:
    """Call its methods within `Supervisor.exclusively`. `among` limits one to these addresses."""

    def __init__(self, driver: Driver, spec: PipelineSpec) -> None:
        self.spec = spec
        self.step = 0
        self.loss_scale = LossScale() if spec.scales_loss else None
        self.loads = 0  # how often the weights were replaced by others, since they were opened
        self.identity: Identity = {}
        self.layout = ShardLayout(spec)
        self.replicas = Replicas(driver)
        self._driver = driver

    def differences_from(self, saved: Identity, kinds: Collection[str]) -> str | None:
        return differences_of_models(saved, self.identity, self.spec, kinds)

    def take_start_from(self, saved: Identity) -> None:
        """The weights now come from training that began where `saved` says, if it does."""
        own = {key: digest for key, digest in self.identity.items() if key != "start"}
        self.identity = own | {key: saved[key] for key in saved.keys() & {"start"}}

    def weights(self, among: Collection[str] | None = None) -> WholeStateDict:
        return self._whole(Weights.state_dict, among)

    def saved_weights(self) -> Source:
        """As a file holds them: with the modules' extra state."""
        return Joined(self.weights(), self.ask_modules(ModuleState.extra_state))

    def optimizer_state(self) -> Source:
        """With the loss's scale, and the attributes and unsaved buffers that have changed."""
        further = self.ask_modules(ModuleState.changes)
        further |= self.loss_scale.tensors() if self.loss_scale else {}
        return Joined(self._whole(Optimizers.state, None), further)

    def go_to(self, step: int, saved: Checkpoint | SavedChanges | None) -> None:
        """The part of a load that lies in this process."""
        self.step = step
        if self.loss_scale:
            self.loss_scale = LossScale.saved_in(saved.optimizer_state if saved else None)

    def ask_modules(self, method: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        """A method of `ModuleState`, on the first replica of each worker that has any."""
        return self._driver.collect(self.replicas.with_own_code.firsts, method, *args)

    def write_checkpoint(self, folder: Path, position: dict[str, Any] | None = None) -> None:
        name, optimizers = self.spec.name, describe_optimizers(self.spec)
        manifest = Manifest(name, self.step, optimizers, position or {}, {}, self.identity)
        weights, state = self.saved_weights(), self.optimizer_state()
        write_checkpoint(folder, manifest, weights, state, bases_in(self.identity))

    def check_fit(self, source: Source, origin: str, strict: bool = True) -> None:
        """A file need not have extra state, for which safetensors has no place of its own."""
        given = {k: v for k, v in source.describe().items() if not is_extra_state(k)}
        check_fit(given, self.weights().describe(), origin, strict)

    def check_weights(self, source: Source, origin: str, strict: bool = True) -> None:
        """Their names, shapes and values."""
        if isinstance(source, TensorFile):
            check_same_bases(source.metadata, self.identity, origin)
        self.check_fit(source, origin, strict)
        buffers = self._driver.call_each(self._driver.first_replicas, Weights.buffer_names)
        check_finite(source, self.weights(), set(chain(*buffers)), origin)

    def load_weights(self, source: Source) -> None:
        copy(source, self.weights())
        self._load_module_state([source], None)

    def load(
        self,
        base: Checkpoint | None,
        changes: SavedChanges | None = None,
        among: Collection[str] | None = None,
    ) -> None:
        """Without a `base`, the workers must have their initial weights."""
        driver, addresses = self._driver, list(chain(*self._groups(among)))
        infos = base.optimizer_state.describe() if base else {}
        if changes is not None:
            infos = infos | changes.changes.describe() | changes.optimizer_state.describe()
        if self.spec.optimizer:
            self.layout.check_divides(infos)
        driver.call_each(addresses, TrainingStep.forget)
        driver.call_each(addresses, Optimizers.make_room_for_state, self.layout.shard_infos(infos))
        weights, state = self.weights(among), self._whole(Optimizers.staged_state, among)
        if base is not None:
            copy(base.weights, weights)
            copy(base.optimizer_state, state)
        driver.call_each(addresses, ChangedRows.reset)
        if changes is not None:
            self._write_rows(changes, among)
            copy(changes.weights, weights)
            copy(changes.optimizer_state, state)
        driver.call_each(addresses, Optimizers.install_state)
        if latest := changes or base:
            self._load_module_state([latest.weights, latest.optimizer_state], among)

    def _load_module_state(self, sources: Iterable[Source], among: Collection[str] | None) -> None:
        holders = [a for a in self.replicas.with_own_code.all if among is None or a in among]
        saved: dict[str, Any] = {}
        for source in sources if holders else ():
            others = {name for name in source.describe() if not is_module_state(name)}
            saved |= fetch(Without(source, others))
        if saved:
            self._driver.call_each(holders, ModuleState.load, saved)

    def _write_rows(self, changes: SavedChanges, among: Collection[str] | None) -> None:
        holders = RemoteStateDict(self._driver, Weights.state_dict, self._groups(among)).holders
        for block in chain.from_iterable(map(self.layout.shard_blocks, changes.blocks())):
            table = min(block.keys() - {ROWS}, key=len)  # its state's names are longer
            self._driver.call_each(holders.get(table, ()), Optimizers.write_rows, block)

    def _whole(
        self, state: Callable[[Any], ChunkedStateDict], among: Collection[str] | None
    ) -> WholeStateDict:
        parts = RemoteStateDict(self._driver, state, self._groups(among))
        return WholeStateDict(parts, self.layout)

    def _groups(self, among: Collection[str] | None) -> list[list[str]]:
        groups = [
            [address for address in replicas if among is None or address in among]
            for replicas in self._driver.replicas
        ]
        return [group for group in groups if group]
