"""The three L1 operators under torch.ops.hetero, with their shapes and their derivatives.

They are defined through `torch.library.define`, not `custom_op`, whose first call imports
torch._dynamo: seconds of start-up in every worker. Their derivatives bypass `register_autograd`,
whose general wrapper costs time for which a fast GPU would sit idle.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from hetero.compat import below_autograd
from hetero.kernels import cpu, gpu
from hetero.kernels.types import COST_TYPES


def _empty_cost(x: Tensor) -> Tensor:
    return x.new_empty((), dtype=COST_TYPES[x.dtype])


def _define(name: str, schema: str, *, on_cpu: Any, on_gpu: Any, fake: Any) -> Any:
    qualified_name = f"hetero::{name}"
    torch.library.define(qualified_name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified_name, "cpu", on_cpu)
    torch.library.impl(qualified_name, "cuda", on_gpu)
    torch.library.register_fake(qualified_name, fake)
    return getattr(torch.ops.hetero, name).default


cost = _define(
    "l1_cost",
    "(Tensor x) -> Tensor",
    on_cpu=cpu.cost,
    on_gpu=gpu.cost,
    fake=_empty_cost,
)
gradient = _define(
    "l1_gradient",
    "(Tensor x, Tensor upstream) -> Tensor",
    on_cpu=cpu.gradient,
    on_gpu=gpu.gradient,
    fake=lambda x, upstream: torch.empty_like(x),
)
cost_and_gradient = _define(
    "l1_cost_and_grad",
    "(Tensor x) -> (Tensor, Tensor)",
    on_cpu=cpu.cost_and_gradient,
    on_gpu=gpu.cost_and_gradient,
    fake=lambda x: (_empty_cost(x), torch.empty_like(x)),
)


def _derivative_of(operator: Any) -> Callable[[type[Function]], type[Function]]:
    def register(function: type[Function]) -> type[Function]:
        def record_or_run(*tensors: Tensor) -> Any:
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                return function.apply(*tensors)
            with below_autograd():
                return operator(*tensors)

        torch.library.impl(operator.name(), "Autograd", record_or_run)
        return function

    return register


@_derivative_of(cost)
class _Cost(Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return cost(x)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Tensor:
        return gradient(*context.saved_tensors, upstream)


@_derivative_of(gradient)
class _Gradient(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, upstream: Tensor) -> Tensor:
        context.save_for_backward(x)
        return gradient(x, upstream)

    @staticmethod
    def backward(context: Any, of_gradient: Tensor) -> tuple[Tensor, Tensor]:
        (x,) = context.saved_tensors
        # A sign is flat wherever it has a slope at all.
        return torch.zeros_like(x), (of_gradient * x.sign()).sum(dtype=COST_TYPES[x.dtype])


@_derivative_of(cost_and_gradient)
class _CostAndGradient(Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(x)
        total, signs = cost_and_gradient(x)
        context.mark_non_differentiable(signs)
        context.set_materialize_grads(False)  # or backward would be handed zeros as large as x
        return total, signs

    @staticmethod
    def backward(context: Any, upstream: Tensor | None, _of_signs: None) -> Tensor | None:
        return None if upstream is None else gradient(*context.saved_tensors, upstream)
