"""Tensors that take no memory until they are written, and how to tell that one is being read."""

import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_BYPASS_OPERATORS = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__)


def untouched(layout: Tensor) -> Tensor:
    """Mapped anew, as the allocator may hand out pages that are in use already."""
    pages = mmap.mmap(-1, max(layout.nbytes, layout.itemsize), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=layout.dtype).as_strided(layout.shape, layout.stride())


def needs_no_values(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return is_view or name.endswith("_like") or name.startswith(("new_", "_has_"))


class RawReads(TorchFunctionMode):
    """Tells of a tensor whose memory is about to be reached through no operator."""

    def __init__(self, tell: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._tell = tell

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BYPASS_OPERATORS:
            self._tell(args[0])
        return func(*args, **kwargs or {})
