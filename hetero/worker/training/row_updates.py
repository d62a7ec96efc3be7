"""SGD, Adagrad and SparseAdam for tables with sparse gradients, as torch computes them.

torch passes over each table's rows many times, as sparse tensors. Here the named rows of all tables
of one width are gathered once into a matrix, which is large enough to share among threads, and
scattered once. The state keeps torch's names, so checkpoints are the same.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Settings = dict[str, Any]

_LEFT_TO_TORCH = ("momentum", "weight_decay", "fused", "differentiable")


class TableGradient(NamedTuple):
    table: Tensor
    state: dict[str, Any]
    rows: Tensor  # distinct
    values: Tensor


def is_updated_by_rows(kind: type, settings: Settings, weight: Tensor) -> bool:
    """False if it is for torch to apply this gradient, or to refuse it."""
    gradient = weight.grad
    if gradient is None or not gradient.is_sparse or gradient.sparse_dim() != 1:
        return False
    if weight.is_complex() or weight.is_sparse or any(map(settings.get, _LEFT_TO_TORCH)):
        return False
    return kind in _UPDATES


def update_rows(kind: type, settings: Settings, gradients: Iterable[TableGradient]) -> None:
    alike = defaultdict(list)
    for gradient in gradients:
        table, steps = gradient.table, float(gradient.state.get("step", 0))
        alike[table.shape[1:], table.dtype, table.device, steps].append(gradient)
    for group in alike.values():
        rows = _Rows(group)
        _UPDATES[kind](settings, rows, -rows.gradient if settings["maximize"] else rows.gradient)


class _Rows:
    """The named rows of several tables, as one matrix. `entry` picks a tensor of their state."""

    def __init__(self, gradients: Sequence[TableGradient]) -> None:
        self._gradients = gradients
        self._counts = [len(gradient.rows) for gradient in gradients]
        values = [gradient.values for gradient in gradients]
        self.gradient = torch.cat(values) if len(values) > 1 else values[0]

    def count_step(self, first_state: Callable[[Tensor], dict[str, Any]]) -> float:
        for table, state, _, _ in self._gradients:
            if not state:
                state.update(first_state(table))
            state["step"] += 1
        return float(self._gradients[0].state["step"])

    def read(self, entry: str | None = None) -> Tensor:
        matrix = self.gradient.new_empty(self.gradient.shape)
        for (table, state, rows, _), part in self._parts_of(matrix):
            torch.index_select(state[entry] if entry else table, 0, rows, out=part)
        return matrix

    def write(self, matrix: Tensor, entry: str | None = None) -> None:
        for (table, state, rows, _), part in self._parts_of(matrix):
            (state[entry] if entry else table).index_copy_(0, rows, part)

    def _parts_of(self, matrix: Tensor) -> Iterable[tuple[TableGradient, Tensor]]:
        return zip(self._gradients, matrix.split(self._counts), strict=True)


def _sgd(settings: Settings, rows: _Rows, gradient: Tensor) -> None:
    rows.write(rows.read().add_(gradient, alpha=-settings["lr"]))


def _adagrad(settings: Settings, rows: _Rows, gradient: Tensor) -> None:
    first = settings["initial_accumulator_value"]
    step = rows.count_step(
        lambda table: {"step": torch.tensor(0.0), "sum": torch.full_like(table, first)}
    )
    rate = settings["lr"] / (1 + (step - 1) * settings["lr_decay"])
    sums = rows.read("sum").add_(gradient * gradient)
    rows.write(sums, "sum")
    change = torch.div(gradient, sums.sqrt_().add_(settings["eps"]), out=sums)
    rows.write(rows.read().add_(change, alpha=-rate))


def _sparse_adam(settings: Settings, rows: _Rows, gradient: Tensor) -> None:
    entries = "exp_avg", "exp_avg_sq"
    step = rows.count_step(
        lambda table: {"step": 0} | {k: torch.zeros_like(table) for k in entries}
    )
    first, second = settings["betas"]
    mean = _move_average(rows, "exp_avg", gradient, first)
    square = _move_average(rows, "exp_avg_sq", gradient * gradient, second)
    rate = settings["lr"] * math.sqrt(1 - second**step) / (1 - first**step)
    change = mean.div_(square.sqrt_().add_(settings["eps"])).mul_(-rate)
    rows.write(rows.read().add_(change))


def _move_average(rows: _Rows, entry: str, values: Tensor, decay: float) -> Tensor:
    average = rows.read(entry)
    rows.write(average.add_((values - average).mul_(1 - decay)), entry)
    return average


_UPDATES: dict[type, Callable[[Settings, _Rows, Tensor], None]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adagrad: _adagrad,
    torch.optim.SparseAdam: _sparse_adam,
}
