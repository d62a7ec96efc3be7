"""The three L1 operators under torch.ops.hetero, with their shapes and their derivatives.

They are defined through `torch.library.define`, not `custom_op`, whose first call imports
torch._dynamo: seconds of start-up in every worker.
"""

from typing import Any

import torch
from torch import Tensor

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


def _save_x(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[0])


def _save_x_and_detach_signs(
    ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]
) -> None:
    _save_x(ctx, inputs, output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or backward would be handed zeros as large as x


def _cost_backward(ctx: Any, upstream: Tensor | None, *_of_signs: None) -> Tensor | None:
    return None if upstream is None else gradient(ctx.saved_tensors[0], upstream)


def _gradient_backward(ctx: Any, of_gradient: Tensor) -> tuple[Tensor, Tensor]:
    (x,) = ctx.saved_tensors
    # A sign is flat wherever it has a slope at all.
    return torch.zeros_like(x), (of_gradient * x.sign()).sum(dtype=COST_TYPES[x.dtype])


torch.library.register_autograd(cost, _cost_backward, setup_context=_save_x)
torch.library.register_autograd(gradient, _gradient_backward, setup_context=_save_x)
torch.library.register_autograd(
    cost_and_gradient, _cost_backward, setup_context=_save_x_and_detach_signs
)
