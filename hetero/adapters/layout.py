"""Treating a tensor of any strides as one run of memory, for work that ignores element order."""

from torch import Tensor


def without_gaps(tensor: Tensor) -> Tensor:
    """`tensor` if each place in its run of memory holds one element, else a copy of which that is
    true. Transposed and channels-last tensors need no copy, and `empty_like` repeats their layout.
    """
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor if tensor.permute(by_stride).is_contiguous() else tensor.clone()


def in_memory_order(tensor: Tensor) -> Tensor:
    """A flat view of a tensor that has no gaps."""
    return tensor.as_strided((tensor.numel(),), (1,))
