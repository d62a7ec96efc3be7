"""L1Cost and L1Penalty, as functions and as modules."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from hetero.adapters.transforms import is_transformed
from hetero.errors import InputError, SpecError
from hetero.kernels import operators
from hetero.kernels.cpu import ROW_LENGTH
from hetero.kernels.types import COST_TYPES


def l1_cost(x: Tensor) -> Tensor:
    """The sum of absolute values: float64 for float64, else float32.

    Its gradient is +1, -1, or 0 at zero and NaN, times the upstream gradient.
    """
    _check_input("L1Cost", x)
    return operators.cost(x) if _suits_operator(x) else _plain_cost(x)


def l1_cost_and_grad(x: Tensor) -> tuple[Tensor, Tensor]:
    """`l1_cost(x)` and its gradient, from one pass over x."""
    _check_input("L1Cost", x)
    if _suits_operator(x):
        return operators.cost_and_gradient(x)
    return _plain_cost(x), x.detach().sign()


def l1_penalty(x: Tensor, weight: float, size_average: bool = False) -> Tensor:
    """The values of x. Its gradient gains `weight × sign(x)`, over x's size with `size_average`."""
    _check_input("L1Penalty", x)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return _Penalty.apply(x, weight / max(x.numel(), 1) if size_average else weight)


class L1Cost(nn.Module):
    """The sum of the absolute values of its input. See `l1_cost`."""

    reduction = "sum"

    def forward(self, input: Tensor) -> Tensor:
        return l1_cost(input)


class L1Penalty(nn.Module):
    """Passes its input through, and pulls it towards zero in backward. See `l1_penalty`."""

    def __init__(self, weight: float, size_average: bool = False) -> None:
        super().__init__()
        is_number = isinstance(weight, float | Real) and not isinstance(weight, bool)
        if not (is_number and math.isfinite(weight)):
            raise SpecError(f"L1Penalty's 'weight' must be a finite number, not {weight!r}")
        self.weight = float(weight)
        self.size_average = size_average

    def forward(self, input: Tensor) -> Tensor:
        return l1_penalty(input, self.weight, self.size_average)

    def extra_repr(self) -> str:
        return f"weight={self.weight}, size_average={self.size_average}"


class _Penalty(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, slope: float) -> Tensor:
        return x.clone()  # autograd would forbid the next module to change a view in place

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        x, context.slope = inputs
        context.save_for_backward(x)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (x,) = context.saved_tensors
        if upstream.dtype is torch.float16:  # which may not hold a scaled slope as `alpha`
            return upstream + x.sign() * context.slope, None
        return upstream.add(x.sign(), alpha=context.slope), None


def _suits_operator(x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return x.is_cuda or x.is_cpu
    # On the CPU, plain torch is done with what fits in cache before a Python operator has started.
    return (x.is_cuda or (x.is_cpu and x.numel() > ROW_LENGTH)) and not is_transformed(x)


def _plain_cost(x: Tensor) -> Tensor:
    cost_type = COST_TYPES[x.dtype]
    return (x if x.dtype == cost_type else x.to(cost_type)).abs().sum()


def _check_input(module: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise InputError(f"{module} got a value of type '{type(x).__qualname__}'; pass one tensor")
    if x.dtype not in COST_TYPES:
        raise InputError(
            f"{module} got a {x.dtype} tensor; cast it to float16, bfloat16, float32 or float64"
        )
    if x.layout != torch.strided or x.is_nested:
        kind = "nested" if x.is_nested else x.layout
        raise InputError(f"{module} got a {kind} tensor; pass its values() or a dense tensor")
