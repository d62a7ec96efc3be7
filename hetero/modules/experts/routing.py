"""The forward of any experts that follow transformers' interface, for a given kind of product."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from torch import Tensor

Product = Callable[[Tensor, str, Tensor], Tensor]
"""Of rows, the name of a stack of weights, and each row's expert. Like experts' rows adjoin."""


def is_experts(layer: Any) -> bool:
    """By the interface's attributes, so that transformers need not be imported."""
    return hasattr(layer, "_apply_gate") and "is_transposed" in vars(layer)


def has_usual_forward(layer: Any) -> bool:
    return type(layer).forward.__globals__["__name__"] == "transformers.integrations.moe"


def stacks_of(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def route(
    layer: Any, product: Product, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Each expert takes all its tokens at once, and a token's results are summed in float32."""
    experts, order = top_k_index.flatten().sort(stable=True)

    def project(rows: Tensor, name: str) -> Tensor:
        rows = product(rows, name, experts)
        if not layer.has_bias:
            return rows
        return rows + getattr(layer, f"{name}_bias").index_select(0, experts).to(rows.dtype)

    up, down = stacks_of(layer)
    rows = project(hidden_states.index_select(0, order // top_k_index.shape[-1]), up)
    rows = project(layer._apply_gate(rows) if layer.has_gate else layer.act_fn(rows), down)
    if getattr(layer, "has_post_expert_norm", False):
        rows = layer._apply_post_expert_norm(rows, experts)
    by_token = (
        rows.new_empty(rows.shape).index_copy_(0, order, rows).unflatten(0, top_k_index.shape)
    )
    return (by_token * top_k_weights.unsqueeze(-1)).sum(-2).to(hidden_states.dtype)


def runs_of(experts: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, with those."""
    start = 0
    for expert, run in groupby(experts.tolist()):
        stop = start + len(list(run))
        yield expert, slice(start, stop)
        start = stop
