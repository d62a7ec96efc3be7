"""Training by the caller's own loop: `backward`, then an optimizer, with no `train_step`.

No journal can replay such a loop. A worker lost in the middle of one is therefore an error, and
is never replaced with older weights.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, compress
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hetero.errors import WorkerLostError
from hetero.pipeline.state.manager import StateManager
from hetero.runtime.driver import Driver
from hetero.storage.state_dicts import TensorInfo
from hetero.worker.state.module_state import ModuleState
from hetero.worker.state.weights import Weights
from hetero.worker.training.optimizer_shard import OptimizerShards, ShardCall, is_shard

P = ParamSpec("P")
Result = TypeVar("Result")


class CustomLoop:
    def __init__(self, driver: Driver, state: StateManager) -> None:
        self._workers, self._snapshots = state.workers, state.snapshots
        self._replicas = state.workers.replicas
        self._trainable = self._replicas.trainable
        self.has_trainable_weights = bool(self._trainable.all)
        self._has_replicated_state = bool(
            self._replicas.buffered.replicated or self._replicas.with_own_code.replicated
        )
        self.has_optimizer = False  # hetero.Optimizer sets it
        self._is_watching = False
        self._driver = driver
        self._exclusively = driver.supervisor.exclusively
        self._losses_before_gradients: int | None = None

    def expect_forward(self) -> None:
        """A forward in train mode moves buffers, such as a running mean."""
        buffered = self._replicas.buffered.all
        if not self._snapshots.unrecorded.issuperset(buffered):
            self._exclusively(lambda: self._snapshots.expect_unrecorded_change(buffered))
        if self._has_replicated_state:
            self._driver.dispatcher.are_firsts_ahead = True

    def note_forward(self, number: int) -> None:
        """After a forward in train mode, which may have counted something in an attribute.

        Asking costs a round trip, so it asks after the first, the second, the fourth and so on.
        """
        with_own_code = self._replicas.with_own_code

        def ask() -> None:
            changes = self._driver.call_each(with_own_code.firsts, ModuleState.has_changed)
            if changed := list(chain(*compress(with_own_code.groups, changes))):
                self._snapshots.expect_unrecorded_change(changed)

        if with_own_code.all and not number & (number + 1):
            self._exclusively(ask)

    def share_buffers(self) -> None:
        if self._has_replicated_state:
            self._exclusively(self._replicas.share_buffers)

    def expect_gradients(self) -> None:
        if self._losses_before_gradients is None:
            self._losses_before_gradients = self.losses
        if not (self.has_optimizer or self._is_watching):
            self._is_watching = True
            _watched.add(self)
            _watch_optimizers()

    def warn_if_untrained(self) -> None:
        is_ready = self._driver.supervisor.state == "ready"
        if self.has_trainable_weights and is_ready and not self.has_optimizer:
            warnings.warn(
                f"pipeline '{self._workers.spec.name}' has gradients in its actors that a plain "
                "optimizer cannot reach; use hetero.Optimizer(model, ...), or freeze its modules",
                stacklevel=4,
            )

    def gradients(self) -> dict[str, Tensor | None]:
        def collect() -> dict[str, Tensor | None]:
            if not self._trainable.replicated:
                return self._driver.collect(self._trainable.all, Weights.gradients)
            with self._summed_gradients():
                return self._driver.collect(self._trainable.firsts, Weights.gradients)

        gradients = self._exclusively(collect)
        self._check_gradients_are_whole()
        return self._workers.layout.whole_gradients(gradients)

    def zero_grad(self) -> None:
        self._call_exclusively(self._trainable.all, Weights.drop_gradients)
        self._losses_before_gradients = None
        if self in _watched:  # until the next backward there is nothing to warn of
            _watched.discard(self)
            self._is_watching = False

    def trainable_weights(self) -> dict[str, TensorInfo]:
        shares = self._call_exclusively(self._trainable.firsts, Weights.describe_trainable)
        return {name: info for share in shares for name, info in share.items()}

    def ask(self, call: ShardCall) -> list[Any]:
        """On the first replica of each worker that can learn."""
        return self._call_exclusively(self._trainable.firsts, OptimizerShards.perform, call)

    def update(self, call: ShardCall | None) -> list[Any]:
        """On every replica that can learn, between runs. It is never repeated.

        Each replica sees the summed gradients. None only sums.
        """
        everyone = self._trainable.all

        def change() -> list[Any]:
            with self._summed_gradients():
                self._snapshots.expect_unrecorded_change(everyone)
                if call is None:
                    return []
                self._replicas.share_written_weights()
                return self._driver.call_each(everyone, OptimizerShards.perform, call)

        self._check_gradients_are_whole()
        return self._exclusively(change, may_repeat=False)

    @property
    def losses(self) -> int:
        """How many workers have been lost so far."""
        return self._driver.dispatcher.losses

    def check(self, call: ShardCall) -> None:
        """Raise what an `update` would for lost gradients, or what the call does on a replica."""
        self._call_exclusively(self._trainable.all, OptimizerShards.perform, call)
        self._check_gradients_are_whole()

    @contextlib.contextmanager
    def _summed_gradients(self) -> Iterator[None]:
        """Afterwards the first replica alone keeps them, or the next sum would count them again."""
        with self._driver.dispatcher.paused(self._driver.supervisor.long_deadline()):
            self._check_gradients_are_whole()
            self._replicas.sum_gradients()
            try:
                yield
            finally:
                others = set(self._trainable.all) - set(self._trainable.firsts)
                self._driver.call_each(others, Weights.drop_gradients)

    def _call_exclusively(
        self,
        addresses: list[str],
        function: Callable[Concatenate[Any, P], Result],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[Result]:
        return self._exclusively(
            lambda: self._driver.call_each(addresses, function, *args, **kwargs)
        )

    def _check_gradients_are_whole(self) -> None:
        if self._losses_before_gradients not in (None, self.losses):
            raise WorkerLostError(
                "a worker was lost with its gradients; call zero_grad() and run the batch again"
            )


_watched: weakref.WeakSet[CustomLoop] = weakref.WeakSet()


@cache
def _watch_optimizers() -> None:
    """Each watched pipeline gets one chance to warn, at the next step of any optimizer."""

    def before_step(optimizer: Any, *_: Any) -> None:
        while _watched and not is_shard(optimizer):
            _watched.pop().warn_if_untrained()

    register_optimizer_step_pre_hook(before_step)
