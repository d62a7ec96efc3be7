"""Snapshots of a split model at its optimizers' steps, and the way back to one after a loss.

The user's own loop cannot be replayed, as a pipeline's journal is. So everything goes back
together: the weights on every worker and in the caller, and the optimizers' state.
"""

import functools
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hetero.errors import UnavailableError, WorkerLostError, explaining_os_errors
from hetero.runtime.supervisor import MOST_RESTARTS
from hetero.scratch import scratch_folder
from hetero.split.module_caller import ModuleCaller
from hetero.split.split_workers import SplitWorkers
from hetero.storage.state_dicts import ChunkedStateDict, copy
from hetero.storage.tensor_file import TensorFile, write_tensor_file, writing
from hetero.worker.optimizer_shard import is_shard
from hetero.worker.weights import Weights

_recoveries: "weakref.WeakSet[Recovery]" = weakref.WeakSet()


class _Snapshot(NamedTuple):
    folder: Path
    step: int
    random_state: torch.Tensor

    def weights(self, holder: int | str) -> Path:
        return self.folder / f"{holder}.safetensors"

    def state(self, optimizer: Optimizer) -> Path:
        return self.folder / f"{id(optimizer)}.pt"


class Recovery:
    """A step is complete once each of the model's optimizers has taken one, or one takes two.

    An optimizer is known from its first step. That belongs to the step that seemed complete, if
    an older optimizer goes on after it.
    """

    def __init__(
        self,
        model: nn.Module,
        workers: SplitWorkers,
        callers: Sequence[ModuleCaller],
        install: Callable[[], None],
        every: int,
    ) -> None:
        """`install` gives new workers the modules, with no values in their weights."""
        self._model = model
        self._workers = workers
        self._callers = callers
        self._install = install
        self._every = every
        self._folder = workers.resources.enter_context(scratch_folder("hetero-snapshots-"))
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._latecomers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # since the last step
        self._step = 0
        self._lock = threading.RLock()
        self._is_restoring = False
        self._snapshot = self._write_snapshot()
        workers.recover = self._recover
        workers.before_changes.append(self._wait_for_restore)
        _recoveries.add(self)
        _watch_optimizers()

    def after_load(self, *_: object) -> None:
        """Of the model's state dict, or an optimizer's."""
        if self.is_open and not self._is_restoring:
            self._take_snapshot()

    def before_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._stepped:
            self._count_step()
        elif self._latecomers and optimizer in self._optimizers:
            self._end_step()
        if optimizer not in self._optimizers and self._is_trained_by(optimizer):
            if self._optimizers and self._stepped <= self._latecomers:
                self._latecomers.add(optimizer)
            _save_state(optimizer, self._snapshot)
            self._optimizers.add(optimizer)
            optimizer.register_load_state_dict_post_hook(self.after_load)

    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers:
            self._stepped.add(optimizer)
            if len(self._stepped) == len(self._optimizers) and not self._may_have_others():
                self._count_step()

    @property
    def is_open(self) -> bool:
        return self._workers.driver.supervisor.state == "ready"

    def _count_step(self) -> None:
        self._step += 1
        self._end_step()

    def _end_step(self) -> None:
        self._stepped.clear()
        self._latecomers.clear()
        if self._step % self._every == 0:
            self._take_snapshot()

    def _take_snapshot(self) -> None:
        """The last one stands until this one is whole."""
        new = self._write_snapshot()
        old, self._snapshot = self._snapshot, new
        shutil.rmtree(old.folder, ignore_errors=True)

    def _is_trained_by(self, optimizer: Optimizer) -> bool:
        return not _weights_in([optimizer]).isdisjoint(map(id, self._model.parameters()))

    def _may_have_others(self) -> bool:
        """In the first step: whether some weights are left for an optimizer that is yet to step."""
        known = _weights_in(self._optimizers)
        others = (each for each in self._model.parameters() if id(each) not in known)
        return not self._step and any(each.requires_grad for each in others)

    def _local_weights(self) -> ChunkedStateDict:
        weights = Weights({"": self._model})
        return ChunkedStateDict({**weights.parameters(), **weights.buffers()})

    def _write_snapshot(self) -> _Snapshot:
        with explaining_os_errors(f"write a snapshot in {self._folder}"):
            folder = Path(tempfile.mkdtemp(dir=self._folder))
        snapshot = _Snapshot(folder, self._step, torch.get_rng_state())
        try:
            with self._workers.changing():
                for number, caller in enumerate(self._callers):
                    write_tensor_file(snapshot.weights(number), caller.weights.state, flushes=False)
            write_tensor_file(snapshot.weights("caller"), self._local_weights(), flushes=False)
            for optimizer in self._optimizers:
                _save_state(optimizer, snapshot)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return snapshot

    def _wait_for_restore(self) -> None:
        with self._lock:
            pass

    def _recover(self, loss: WorkerLostError) -> WorkerLostError:
        with self._lock:
            if self._is_restoring or not self._workers.driver.workers.lost:
                return loss
            self._is_restoring = True
            try:
                self._restore_in_the_end(loss)
            except BaseException:
                self._workers.close()  # or it would go on with a part of its weights
                raise
            finally:
                self._is_restoring = False
        told = WorkerLostError(
            f"{loss}; it was replaced, and the model is back at its snapshot of step {self._step}, "
            "with no gradients, so go on from there"
        )
        told.step = self._step
        return told

    def _restore_in_the_end(self, loss: WorkerLostError) -> None:
        for _ in range(MOST_RESTARTS):
            try:
                return self._restore(loss)
            except WorkerLostError as error:
                loss = error
        raise UnavailableError(f"the model has failed: {loss}, after {MOST_RESTARTS} restarts")

    def _restore(self, loss: WorkerLostError) -> None:
        snapshot = self._snapshot
        self._workers.driver.supervisor.replace_all(loss)
        self._install()
        for number, caller in enumerate(self._callers):
            caller.start_again(TensorFile(snapshot.weights(number)))
        local = self._local_weights()
        with torch.no_grad():
            copy(TensorFile(snapshot.weights("caller")), local)
        for weight in local.tensors.values():
            weight.grad = None
        for optimizer in self._optimizers:
            # Its settings stay, since they belong to a scheduler that has not gone back.
            groups = Optimizer.state_dict(optimizer)["param_groups"]
            state = torch.load(snapshot.state(optimizer), weights_only=False)
            optimizer.load_state_dict({"state": state, "param_groups": groups})
        torch.set_rng_state(snapshot.random_state)
        self._step = snapshot.step
        self._stepped.clear()
        self._latecomers.clear()


def _weights_in(optimizers: Any) -> set[int]:
    groups = chain.from_iterable(optimizer.param_groups for optimizer in optimizers)
    return {id(weight) for group in groups for weight in group["params"]}


def _save_state(optimizer: Optimizer, snapshot: _Snapshot) -> None:
    state, path = optimizer.state_dict()["state"], snapshot.state(optimizer)
    with writing(path), path.open("wb") as file:
        torch.save(state, file)


@functools.cache
def _watch_optimizers() -> None:
    def tell(method: Callable[[Recovery, Optimizer], None], optimizer: Optimizer, *_: Any) -> None:
        for recovery in list(_recoveries):
            if recovery.is_open and not is_shard(optimizer):
                method(recovery, optimizer)

    register_optimizer_step_pre_hook(functools.partial(tell, Recovery.before_step))
    register_optimizer_step_post_hook(functools.partial(tell, Recovery.after_step))
