"""The factor on a loss under float16 autocast. It moves as in `torch.amp.GradScaler`."""

from typing import NamedTuple

import torch
from torch import Tensor

from hetero.storage.state_dicts import Source

_NAME = "loss_scale"  # among the optimizer's state, where every other name has a dot
_GROWTH_INTERVAL = 2000
_MOST = 2.0**127  # of the powers of two in float32
_LEAST = 2.0**-24  # of those in float16


class LossScale(NamedTuple):
    factor: float = 2.0**16
    steps: int = 0  # since the factor last changed

    @classmethod
    def saved_in(cls, optimizer_state: Source | None) -> "LossScale":
        if optimizer_state is None or _NAME not in optimizer_state.describe():
            return cls()
        factor, steps = optimizer_state.read([(_NAME, 0, 2)])[0].tolist()
        return cls(factor, int(steps))

    @property
    def can_shrink(self) -> bool:
        return self.factor > _LEAST

    def tensors(self) -> dict[str, Tensor]:
        return {_NAME: torch.tensor(self, dtype=torch.float64)}

    def after_step(self, has_overflowed: bool) -> "LossScale":
        if has_overflowed:
            return LossScale(self.factor / 2)
        if self.steps + 1 == _GROWTH_INTERVAL:
            return LossScale(min(self.factor * 2, _MOST))
        return LossScale(self.factor, self.steps + 1)
