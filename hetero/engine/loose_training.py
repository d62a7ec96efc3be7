"""Training by the caller's own loop: `backward`, then an optimizer, with no `train_step`.

No journal can replay such a loop. A worker lost in the middle of one is therefore an error, and
is never replaced with older weights.
"""

import warnings
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hetero.engine.keeper import Keeper
from hetero.engine.supervisor import Supervisor
from hetero.engine.training import Trainer
from hetero.errors import WorkerLostError


class LooseTraining:
    def __init__(self, supervisor: Supervisor, trainer: Trainer, keeper: Keeper) -> None:
        self.has_trainable_weights = bool(trainer.trainable)
        self.has_optimizer = False  # hetero.Optimizer sets it
        self._is_watching = False
        self._supervisor = supervisor
        self._crew = supervisor.crew
        self._trainer = trainer
        self._keeper = keeper
        self._trainable = [address for group in trainer.trainable for address in group]
        self._buffered = [address for group in trainer.buffered for address in group]
        self._losses_before_gradients: int | None = None

    def expect_forward(self) -> None:
        """A forward in train mode moves buffers, such as a running mean."""
        if not self._keeper.is_unrecorded(self._buffered):
            self._keeper.in_turn(lambda: self._keeper.expect_unrecorded_change(self._buffered))

    def share_buffers(self) -> None:
        if any(len(group) > 1 for group in self._trainer.buffered):
            self._keeper.in_turn(self._trainer.share_buffers)

    def expect_gradients(self) -> None:
        if self._losses_before_gradients is None:
            self._losses_before_gradients = self._supervisor.dispatcher.losses
        if not (self.has_optimizer or self._is_watching):
            self._is_watching = True
            _watched.add(self)
            _watch_optimizers()

    def warn_if_untrained(self) -> None:
        if not self.has_optimizer and self._trainable and self._supervisor.state == "ready":
            warnings.warn(
                f"pipeline '{self._supervisor.spec.name}' has gradients in its actors that a plain "
                "optimizer cannot reach; use hetero.Optimizer(model, ...), or freeze its modules",
                stacklevel=4,
            )

    def gradients(self) -> dict[str, Tensor | None]:
        def collect() -> dict[str, Tensor | None]:
            groups = map(self._trainer.gradients_of, self._trainer.trainable)
            return {name: gradient for group in groups for name, gradient in group.items()}

        gradients = self._keeper.in_turn(collect)
        self._check_gradients_are_whole()
        return gradients

    def zero_grad(self) -> None:
        self._keeper.in_turn(
            lambda: self._crew.call_each(self._trainable, "weights.set_gradients", {})
        )
        self._losses_before_gradients = None
        if self in _watched:  # until the next backward there is nothing to warn of
            _watched.discard(self)
            self._is_watching = False

    def ask(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """`function(worker, *arguments)` on the first replica of each worker that can learn."""
        firsts = [group[0] for group in self._trainer.trainable]
        return self._keeper.in_turn(
            lambda: self._crew.call_each(firsts, "apply", function, *arguments)
        )

    def update(self, function: Callable[..., Any], *arguments: Any) -> None:
        """`function(worker, *arguments)` on every replica that can learn, between runs.

        It may change weights, so it is never repeated. Each replica sees the summed gradients; the
        first then keeps them.
        """

        def change() -> None:
            with self._supervisor.dispatcher.paused(self._keeper.deadline()):
                self._check_gradients_are_whole()
                self._keeper.expect_unrecorded_change(self._trainable)
                self._trainer.sum_gradients()
                self._crew.call_each(self._trainable, "apply", function, *arguments)
                others = [address for group in self._trainer.trainable for address in group[1:]]
                self._crew.call_each(others, "weights.set_gradients", {})

        self._check_gradients_are_whole()
        self._keeper.in_turn(change, may_repeat=False)

    @property
    def losses(self) -> int:
        """How many workers have been lost so far."""
        return self._supervisor.dispatcher.losses

    def check(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Raise what an `update` would for lost gradients, or what `function` does on a replica."""
        self._keeper.in_turn(
            lambda: self._crew.call_each(self._trainable, "apply", function, *arguments)
        )
        self._check_gradients_are_whole()

    def _check_gradients_are_whole(self) -> None:
        if self._losses_before_gradients not in (None, self._supervisor.dispatcher.losses):
            raise WorkerLostError(
                "a worker was lost with its gradients; call zero_grad() and run the batch again"
            )


_watched: weakref.WeakSet[LooseTraining] = weakref.WeakSet()


@cache
def _watch_optimizers() -> None:
    """Each watched pipeline gets one chance to warn, at the next step of any optimizer."""

    def before_step(*_: Any) -> None:
        while _watched:
            _watched.pop().warn_if_untrained()

    register_optimizer_step_pre_hook(before_step)
