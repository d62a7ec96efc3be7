"""SGD, Adagrad and SparseAdam for a table with a sparse gradient, as torch computes them.

torch passes over a step's rows many times, as sparse tensors. Here each named row and its state
are gathered once and scattered once. The state keeps torch's names, so checkpoints are the same.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Settings = dict[str, Any]
State = dict[str, Any]
RowUpdate = Callable[[Settings, State, Tensor, Tensor, Tensor], None]
"""Takes a group's settings, a table's state, the table, distinct rows and their gradients."""

_LEFT_TO_TORCH = ("momentum", "weight_decay", "fused", "differentiable")


def row_update_for(kind: type, settings: Settings, weight: Tensor) -> RowUpdate | None:
    """None if it is for torch to apply this gradient, or to refuse it."""
    gradient = weight.grad
    if gradient is None or not gradient.is_sparse or gradient.sparse_dim() != 1:
        return None
    if weight.is_complex() or weight.is_sparse or any(map(settings.get, _LEFT_TO_TORCH)):
        return None
    return _UPDATES.get(kind)


def _sgd(settings: Settings, _: State, table: Tensor, rows: Tensor, gradient: Tensor) -> None:
    table.index_copy_(0, rows, table.index_select(0, rows).add_(gradient, alpha=-settings["lr"]))


def _adagrad(
    settings: Settings, state: State, table: Tensor, rows: Tensor, gradient: Tensor
) -> None:
    if not state:
        first = settings["initial_accumulator_value"]
        state.update(step=torch.tensor(0.0), sum=torch.full_like(table, first))
    state["step"] += 1
    rate = settings["lr"] / (1 + (state["step"].item() - 1) * settings["lr_decay"])
    sums = state["sum"].index_select(0, rows).add_(gradient * gradient)
    state["sum"].index_copy_(0, rows, sums)
    change = torch.div(gradient, sums.sqrt_().add_(settings["eps"]), out=sums)
    table.index_copy_(0, rows, table.index_select(0, rows).add_(change, alpha=-rate))


def _sparse_adam(
    settings: Settings, state: State, table: Tensor, rows: Tensor, gradient: Tensor
) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table))
    state["step"] += 1
    first, second = settings["betas"]
    mean = _move_average(state["exp_avg"], rows, gradient, first)
    square = _move_average(state["exp_avg_sq"], rows, gradient * gradient, second)
    rate = settings["lr"] * math.sqrt(1 - second ** state["step"]) / (1 - first ** state["step"])
    change = mean.div_(square.sqrt_().add_(settings["eps"])).mul_(-rate)
    table.index_copy_(0, rows, table.index_select(0, rows).add_(change))


def _move_average(averages: Tensor, rows: Tensor, values: Tensor, decay: float) -> Tensor:
    own = averages.index_select(0, rows)
    own.add_((values - own).mul_(1 - decay))
    averages.index_copy_(0, rows, own)
    return own


_UPDATES: dict[type, RowUpdate] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adagrad: _adagrad,
    torch.optim.SparseAdam: _sparse_adam,
}
