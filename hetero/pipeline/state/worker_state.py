"""The weights and the optimizers' state in a pipeline's workers: reading them, and loading them."""

from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import Any

from hetero.pipeline.training.replicas import Replicas
from hetero.runtime.driver import Driver
from hetero.runtime.remote_state import RemoteStateDict
from hetero.spec import PipelineSpec
from hetero.storage.checkpoint import Checkpoint
from hetero.storage.row_changes import ROWS, SavedChanges
from hetero.storage.sharded import ShardLayout, WholeStateDict
from hetero.storage.state_dicts import ChunkedStateDict, Joined, Source, Without, copy, fetch
from hetero.worker.state.changed_rows import ChangedRows
from hetero.worker.state.module_state import ModuleState, is_module_state
from hetero.worker.state.weights import Weights
from hetero.worker.training.optimizers import Optimizers
from hetero.worker.training.step import TrainingStep


class WorkerState:
    """For the holder of a turn. `among` limits a method to these addresses."""

    def __init__(self, driver: Driver, spec: PipelineSpec, replicas: Replicas) -> None:
        self.layout = ShardLayout(spec)
        self._driver = driver
        self._with_own_code = replicas.with_own_code

    def weights(self, among: Collection[str] | None = None) -> WholeStateDict:
        return self._whole(Weights.state_dict, among)

    def saved_weights(self) -> Source:
        """As a file holds them: with the modules' extra state."""
        return Joined(self.weights(), self.ask_modules(ModuleState.extra_state))

    def optimizer_state(self) -> Source:
        """With the attributes and unsaved buffers that have changed."""
        return Joined(self._whole(Optimizers.state, None), self.ask_modules(ModuleState.changes))

    def buffer_names(self) -> set[str]:
        firsts = [group[0] for group in self._driver.replicas]
        return set(chain(*self._driver.call_each(firsts, Weights.buffer_names)))

    def ask_modules(self, method: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        """A method of `ModuleState`, on the first replica of each worker that has any."""
        found = self._driver.call_each([each[0] for each in self._with_own_code], method, *args)
        return {name: value for each in found for name, value in each.items()}

    def load_module_state(self, sources: Iterable[Source], among: Collection[str] | None) -> None:
        saved: dict[str, Any] = {}
        for source in sources if self._with_own_code else ():
            others = {name for name in source.describe() if not is_module_state(name)}
            saved |= fetch(Without(source, others))
        holders = [e for e in chain(*self._with_own_code) if among is None or e in among]
        self._driver.call_each(holders if saved else (), ModuleState.load, saved)

    def load(
        self, base: Checkpoint | None, changes: SavedChanges | None, among: Collection[str] | None
    ) -> None:
        """Without a `base`, the workers must have their initial weights."""
        driver, addresses = self._driver, list(chain(*self._groups(among)))
        infos = base.optimizer_state.describe() if base else {}
        if changes is not None:
            infos = infos | changes.changes.describe() | changes.optimizer_state.describe()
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
            self.load_module_state([latest.weights, latest.optimizer_state], among)

    def _write_rows(self, changes: SavedChanges, among: Collection[str] | None) -> None:
        holders = RemoteStateDict(self._driver, Weights.state_dict, self._groups(among)).holders
        for block in chain.from_iterable(map(self.layout.shard_blocks, changes.blocks())):
            table = min(block.keys() - {ROWS}, key=len)  # its state's names are longer
            self._driver.call_each(holders.get(table, ()), Optimizers.write_rows, block)

    def _whole(
        self, state: Callable[[Any], ChunkedStateDict], among: Collection[str] | None
    ) -> WholeStateDict:
        return WholeStateDict(
            RemoteStateDict(self._driver, state, self._groups(among)), self.layout
        )

    def _groups(self, among: Collection[str] | None) -> list[list[str]]:
        groups = [
            [address for address in replicas if among is None or address in among]
            for replicas in self._driver.replicas
        ]
        return [group for group in groups if group]
