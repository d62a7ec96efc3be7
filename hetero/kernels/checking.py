"""Checking any way of computing the L1 cost against float64."""

from collections.abc import Callable

import torch
from torch import Tensor

from hetero.errors import KernelError
from hetero.kernels.types import COST_TYPES

TOLERANCE = 1e-6


def check_against_float64(cost_of: Callable[[Tensor], Tensor], device: torch.device | str) -> float:
    """The largest relative error of `cost_of` on `device`; a KernelError if it is wrong.

    It is tried in every type, on many blocks' worth of values from an unaligned start.
    """
    values = torch.randn(300_007, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    largest = 0.0
    for dtype in COST_TYPES:
        exact = values.to(dtype).double()[1:]
        x = values.to(dtype).to(device, copy=True)[1:].requires_grad_()
        cost = cost_of(x)
        (gradient,) = torch.autograd.grad(3 * cost, x)
        error = abs(cost.item() / exact.abs().sum().item() - 1)
        has_right_gradient = torch.equal(gradient.cpu().double(), 3 * exact.sign())
        if not (error <= TOLERANCE and has_right_gradient):
            what = f"a sum that is off by {error:.1e}" if has_right_gradient else "a wrong gradient"
            raise KernelError(
                f"the L1 kernel gave {what} for {dtype}; do not use L1Cost on this device, and "
                "report it with the output of `hetero doctor`"
            )
        largest = max(largest, error)
    return largest
