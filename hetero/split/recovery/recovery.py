"""Snapshots of a split model at its optimizers' steps, and the way back to one after a loss.

The user's own loop cannot be replayed, as a pipeline's journal is. So everything goes back
together: the weights on every worker and in the caller, and the optimizers' state.
"""

import functools
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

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
from hetero.split.calling.caller import ModuleCaller
from hetero.split.recovery.snapshot import Snapshot, schedulers_of, settings_in
from hetero.split.recovery.step_counter import StepCounter, ids_of_weights
from hetero.split.workers.driver import SplitWorkers
from hetero.storage.state_dicts import ChunkedStateDict, copy
from hetero.storage.tensor_file import TensorFile, write_tensor_file
from hetero.worker.state.weights import Weights
from hetero.worker.training.optimizer_shard import are_same, is_shard

_recoveries: "weakref.WeakSet[Recovery]" = weakref.WeakSet()


class Recovery:
    """A late optimizer spoils its step's snapshot, so the one before is kept while one may come."""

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
        self._schedulers: weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[Any] | None]
        self._schedulers = weakref.WeakKeyDictionary()  # of each optimizer that has ever stepped
        self._counter = StepCounter(model)
        self._settings_used: dict[tuple[int, int], Any] = {}  # by step and optimizer's id
        self._repeated: dict[tuple[int, int], Any] = {}  # those of them that a loss took back
        self._lock = threading.RLock()
        self._is_restoring = False
        self._earlier: Snapshot | None = None
        self._snapshot = self._write_snapshot()
        workers.recover = self._recover
        workers.before_changes.append(self._wait_for_restore)
        _recoveries.add(self)
        _watch_optimizers()

    def after_load(self, *_: object) -> None:
        """Of the model's state dict, or an optimizer's."""
        if self.is_open and not self._is_restoring:
            self._take_snapshot(keeps_earlier=False)

    def before_forward(self, *_: object) -> None:
        if torch.is_grad_enabled():
            self._snapshot.keep_attributes(self._model)

    def before_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._schedulers and not self._is_trained_by(optimizer):
            return
        self._counter.begin(optimizer, self._workers.forwards)
        if self._counter.is_late:
            self._drop_doubtful_snapshot()
        snapshots = list(filter(None, (self._snapshot, self._earlier)))
        if optimizer not in self._schedulers:
            for snapshot in snapshots:
                snapshot.keep_state(optimizer)
            self._schedulers[optimizer] = None
            optimizer.register_load_state_dict_post_hook(self.after_load)
        if self._schedulers[optimizer] is None and "initial_lr" in optimizer.param_groups[0]:
            self._schedulers[optimizer] = schedulers_of(optimizer)
        for snapshot in snapshots:
            snapshot.keep_settings(optimizer, self._schedulers[optimizer] or weakref.WeakSet())
        self._check_settings(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._schedulers:
            return
        counter = self._counter
        if counter.end(optimizer, self._workers.forwards):
            if counter.step // self._every > self._snapshot.step // self._every:
                self._take_snapshot(counter.may_have_others() or len(counter.expected) > 1)
        elif counter.is_late and self._snapshot.step == counter.step:
            self._take_snapshot(keeps_earlier=False)  # there was no earlier one to fall back on
        counter.is_late = False

    @property
    def is_open(self) -> bool:
        return self._workers.driver.supervisor.state == "ready"

    def _check_settings(self, optimizer: Optimizer) -> None:
        """A step that is repeated must have the settings that it had."""
        step, settings = self._counter.step - self._counter.is_late, settings_in(optimizer)
        key = step, id(optimizer)
        if key in self._repeated and not are_same(self._repeated.pop(key), settings):
            raise UnavailableError(
                f"step {step + 1} is being repeated with other settings than it had, such as "
                "another learning rate; set them from the step's number, or by a torch scheduler"
            )
        self._settings_used.setdefault(key, settings)

    def _take_snapshot(self, keeps_earlier: bool) -> None:
        """The last one stands until this one is whole."""
        new = self._write_snapshot()
        for old in filter(None, (self._earlier, None if keeps_earlier else self._snapshot)):
            old.delete()
        self._earlier, self._snapshot = self._snapshot if keeps_earlier else None, new
        oldest = (self._earlier or new).step
        self._settings_used = {k: v for k, v in self._settings_used.items() if k[0] >= oldest}

    def _drop_doubtful_snapshot(self) -> None:
        if self._earlier is not None and self._snapshot.step == self._counter.step:
            self._snapshot.delete()
            self._snapshot, self._earlier = self._earlier, None

    def _is_trained_by(self, optimizer: Optimizer) -> bool:
        return not ids_of_weights([optimizer]).isdisjoint(map(id, self._model.parameters()))

    def _local_weights(self) -> ChunkedStateDict:
        weights = Weights({"": self._model})
        return ChunkedStateDict({**weights.parameters(), **weights.buffers()})

    def _write_snapshot(self) -> Snapshot:
        with explaining_os_errors(f"write a snapshot in {self._folder}"):
            folder = Path(tempfile.mkdtemp(dir=self._folder))
        snapshot = Snapshot(folder, self._counter.step, self._counter.expected)
        try:
            with self._workers.changing():
                for number, caller in enumerate(self._callers):
                    write_tensor_file(snapshot.weights(number), caller.weights.state, flushes=False)
            write_tensor_file(snapshot.weights("caller"), self._local_weights(), flushes=False)
            for optimizer in self._schedulers:
                snapshot.keep_state(optimizer)
        except BaseException:
            snapshot.delete()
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
                self._restore_with_retries(loss)
            except BaseException:
                self._workers.close()  # or it would go on with a part of its weights
                raise
            finally:
                self._is_restoring = False
        step = self._counter.step
        told = WorkerLostError(
            f"{loss}; it was replaced, and the model is back at its snapshot of step {step}, "
            "with no gradients, so go on from there"
        )
        told.step = step
        return told

    def _restore_with_retries(self, loss: WorkerLostError) -> None:
        for _ in range(MOST_RESTARTS):
            try:
                return self._restore(loss)
            except WorkerLostError as error:
                loss = error
        raise UnavailableError(f"the model has failed: {loss}, after {MOST_RESTARTS} restarts")

    def _restore(self, loss: WorkerLostError) -> None:
        if not self._counter.stepped and self._counter.may_have_others():
            self._drop_doubtful_snapshot()  # the loss may have met a late optimizer
        snapshot = self._snapshot
        if self._counter.is_late and snapshot.step == self._counter.step:
            raise UnavailableError(
                f"the model has failed: {loss}, and its snapshot was taken before a new optimizer "
                "had finished that step; load your last checkpoint"
            )
        self._counter.is_late = False
        self._workers.driver.supervisor.replace_all(loss)
        self._install()
        for number, caller in enumerate(self._callers):
            caller.start_again(TensorFile(snapshot.weights(number)))
        local = self._local_weights()
        with torch.no_grad():
            copy(TensorFile(snapshot.weights("caller")), local)
        for weight in local.tensors.values():
            weight.grad = None
        for optimizer in self._schedulers:
            snapshot.restore_optimizer(optimizer)
        snapshot.restore_loop(self._model)
        self._counter.reset(snapshot.step, snapshot.expected)
        self._repeated = dict(self._settings_used)


@functools.cache
def _watch_optimizers() -> None:
    def tell(method: Callable[[Recovery, Optimizer], None], optimizer: Optimizer, *_: Any) -> None:
        for recovery in list(_recoveries):
            if recovery.is_open and not is_shard(optimizer):
                method(recovery, optimizer)

    register_optimizer_step_pre_hook(functools.partial(tell, Recovery.before_step))
    register_optimizer_step_post_hook(functools.partial(tell, Recovery.after_step))
