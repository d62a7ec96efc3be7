"""One autograd node around work whose graph lies in the workers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hetero import compat
from hetero.errors import ModuleError

WayBack = Callable[[Sequence[Tensor | None], bool, bool], Sequence[Tensor | None]]
"""From the outputs' gradients, `reaches_weights` and `keeps_graph`, to the inputs' gradients."""


class OnWorkers(nn.Module):
    """A module whose weights and graph lie in workers: a pipeline, or a part of a split model."""


def attach(inputs: Sequence[Tensor], outputs: Sequence[Tensor], way_back: WayBack) -> list[Tensor]:
    """Join tensors that were computed elsewhere to this process's graph.

    Those that required a gradient there do here. `way_back` lives as long as the graph.
    """
    # Without one input that requires grad, torch would skip backward, and the weights with it.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return list(_Elsewhere.apply(way_back, outputs, anchor, *inputs))


class _Elsewhere(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way_back: WayBack, outputs: Sequence[Tensor], *inputs: Tensor) -> Any:
        ctx.way_back = way_back
        ctx.set_materialize_grads(False)
        results = [output.detach() for output in outputs]
        constant = [new for new, old in zip(results, outputs, strict=True) if not old.requires_grad]
        ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise ModuleError("second derivatives do not cross workers; drop create_graph=True")
        # The anchor stands for the remote weights: `torch.autograd.grad` leaves it out.
        reaches_weights = compat.will_execute(ctx.next_functions[0][0])
        keeps_graph = compat.backward_keeps_graph()
        return None, None, None, *ctx.way_back(gradients, reaches_weights, keeps_graph)
