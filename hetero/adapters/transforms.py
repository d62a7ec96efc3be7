"""Telling when a tensor must be left to torch's own operations."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual


def is_transformed(tensor: Tensor) -> bool:
    """Whether `torch.func` or forward-mode autograd is tracking this tensor.

    Neither can see through a raw copy or kernel, and forward mode would silently get a zero.
    """
    return torch.func.debug_unwrap(tensor) is not tensor or unpack_dual(tensor).tangent is not None
