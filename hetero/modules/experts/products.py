"""Each row times its own expert's matrix, on a CPU.

With a row or two for each expert, reading the weights is the limit. `embedding_bag` then does best:
it adds up weighted rows of a table in float32, prefetches them, and takes all experts in one call.
With many rows the limit is the arithmetic, which most processors do fastest in float32.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hetero import compat
from hetero.modules.experts.routing import runs_of

_FEW_ROWS = 4  # for each expert
_LEAST_BAG_WIDTH = 128


def product(rows: Tensor, stack: Tensor, experts: Tensor) -> Tensor:
    """`stack` is [experts, inputs, outputs], and is quickest where it lies so in memory."""
    rows = rows.to(stack.dtype)  # as transformers' own does, also under autocast
    if torch.is_grad_enabled() and (rows.requires_grad or stack.requires_grad):
        return _Product.apply(rows, stack, experts)
    return _multiply(rows, stack, experts)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(rows: Tensor, stack: Tensor, experts: Tensor) -> Tensor:
        return _multiply(rows, stack, experts)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        rows, stack, experts = inputs
        context.save_for_backward(rows if stack.requires_grad else None, stack, experts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, stack, experts = context.saved_tensors
        of_rows = of_stack = None
        if context.needs_input_grad[0]:
            of_rows = product(gradient, stack.mT, experts)
        if context.needs_input_grad[1]:
            of_stack, dtype = torch.zeros_like(stack), type_for_many_rows(stack.dtype)
            with torch.autocast("cpu", enabled=False):
                for expert, own in runs_of(experts):
                    of_stack[expert] = rows[own].T.to(dtype) @ gradient[own].to(dtype)
        return of_rows, of_stack, None


def _multiply(rows: Tensor, stack: Tensor, experts: Tensor) -> Tensor:
    runs = list(runs_of(experts))
    if len(rows) > _FEW_ROWS * len(runs) or not runs:
        return _by_matrices(rows, stack, runs, type_for_many_rows(stack.dtype))
    if stack.is_contiguous():
        return _by_bags(rows, stack.detach(), experts)
    with _without_onednn():
        return _by_matrices(rows, stack, runs, stack.dtype)


def _by_matrices(
    rows: Tensor, stack: Tensor, runs: list[tuple[int, slice]], dtype: torch.dtype
) -> Tensor:
    rows = rows.to(dtype)
    result = rows.new_empty(len(rows), stack.shape[-1])
    widened = None if dtype == stack.dtype else torch.empty_like(stack[0], dtype=dtype)
    for expert, own in runs:
        matrix = stack[expert] if widened is None else widened.copy_(stack[expert])
        torch.mm(rows[own], matrix, out=result[own])
    return result.to(stack.dtype)


def _by_bags(rows: Tensor, stack: Tensor, experts: Tensor) -> Tensor:
    """A bag is one thread's work, so with many threads each row's outputs are cut into several."""
    (count, inputs), outputs, cuts = rows.shape, stack.shape[-1], 1
    while count * cuts < torch.get_num_threads() and outputs % (2 * cuts * _LEAST_BAG_WIDTH) == 0:
        cuts *= 2
    within = torch.arange(inputs * cuts).view(inputs, cuts).T
    ids = (experts.view(-1, 1, 1) * (inputs * cuts) + within).reshape(-1)
    sums, *_ = torch.embedding_bag(
        stack.view(-1, outputs // cuts),
        ids,
        torch.arange(0, len(ids), inputs),
        per_sample_weights=rows.detach().unsqueeze(1).expand(-1, cuts, -1).reshape(-1),
    )
    return sums.view(count, outputs)


def type_for_many_rows(dtype: torch.dtype) -> torch.dtype:
    is_native = dtype is torch.bfloat16 and compat.is_bfloat16_fast()
    return dtype if is_native else torch.promote_types(dtype, torch.float32)


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    """It rearranges a matrix for each product, which costs more than a row's arithmetic."""
    was_enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        if was_enabled:
            torch.backends.mkldnn.enabled = True  # type: ignore[assignment]
