"""Which step of a user's loop an optimizer is taking, since the loop does not say."""

from collections.abc import Iterable
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer


class StepCounter:
    """A step seems complete once each optimizer that took the last step has taken this one.

    An optimizer that comes after that is late: it belongs to that step after all.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._joined: WeakSet[Optimizer] = WeakSet()  # late, after a forward of its own
        self.reset(0, ())

    def reset(self, step: int, expected: Iterable[Optimizer]) -> None:
        self.step = step  # how many are complete
        self.expected = WeakSet(expected)  # the optimizers that took the last step
        self.stepped: WeakSet[Optimizer] = WeakSet()  # those that have taken this one
        self.is_late = False  # of the optimizer that is stepping now
        self._last: tuple[int, int] | None = None  # an optimizer's id, and the forwards before it

    def begin(self, optimizer: Optimizer, forwards: int) -> None:
        """Optimizers with no forward between them take the same step."""
        if optimizer in self.stepped:  # some took no part, and the next forward has run already
            self._complete()
        last, forwards_before = self._last or (id(optimizer), None)
        follows_at_once = last != id(optimizer) and forwards_before == forwards
        if follows_at_once:
            self.stepped |= self._joined  # it began this step, rather than ended the last
        is_unexpected = bool(self.expected) and optimizer not in self.expected
        self.is_late = not self.stepped and (follows_at_once or is_unexpected)
        self._joined = WeakSet([optimizer] if self.is_late and not follows_at_once else [])

    def end(self, optimizer: Optimizer, forwards: int) -> bool:
        """Whether a further step now seems complete."""
        self._last = id(optimizer), forwards
        if self.is_late:
            self.expected.add(optimizer)
            return False
        self.stepped.add(optimizer)
        if self.stepped >= self.expected and (self.expected or not self.may_have_others()):
            self._complete()
            return True
        return False

    def may_have_others(self) -> bool:
        """Whether some weights are left for an optimizer that is yet to take this step."""
        known = ids_of_weights(self.stepped or self.expected)
        return any(
            weight.requires_grad for weight in self._model.parameters() if id(weight) not in known
        )

    def _complete(self) -> None:
        self.step += 1
        self.expected, self.stepped = self.stepped, WeakSet()


def ids_of_weights(optimizers: Iterable[Optimizer]) -> set[int]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return {id(weight) for group in groups for weight in group["params"]}
