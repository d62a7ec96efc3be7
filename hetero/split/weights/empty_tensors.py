"""Tensors with a shape and a type but no data, and the questions that these can answer."""

from typing import Any

import torch
from torch import Tensor

from hetero import compat

_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "requires_grad"),
    *("grad_fn", "retains_grad", "_version", "_backward_hooks", "_post_accumulate_grad_hooks"),
    *("is_leaf", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized"),
)
_METHODS = (
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__dir__"),
    *("is_floating_point", "is_complex", "requires_grad_"),
)
NEED_NO_DATA = {
    *[getattr(Tensor, name).__get__ for name in _PROPERTIES],
    *[getattr(Tensor, name) for name in _METHODS],
    *(Tensor.requires_grad.__set__, torch.numel, torch.is_complex, torch.is_floating_point),  # type: ignore[attr-defined]
    compat.can_take_data_of,
}


def no_data(dtype: torch.dtype, shape: Any, device: torch.device) -> Tensor:
    """One element in the guise of many; NaN, so that code which reads it raw cannot pass."""
    filling = torch.nan if dtype.is_floating_point else 0
    with torch.inference_mode(False):
        return torch.full((), filling, dtype=dtype, device=device).expand(shape)


def set_data(tensor: Tensor, data: Tensor) -> None:
    with compat.as_plain_tensors():
        Tensor.data.__set__(tensor, data)  # type: ignore[attr-defined]
