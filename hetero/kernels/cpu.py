"""The L1 cost on the CPU, from torch's own vectorised and threaded operations.

`x.abs().sum()` writes a copy of x to memory and reads it back. Here each thread takes the
magnitudes of one row at a time into a buffer that stays in its cache, so x crosses the memory bus
once. The rows' sums are added in float64.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from hetero.adapters.layout import in_memory_order, without_gaps
from hetero.kernels.types import COST_TYPES

# 512 KiB of float32: inside a core's L2 cache, and long enough to hide the cost of a Python call.
ROW_LENGTH = 1 << 17


def cost(x: Tensor) -> Tensor:
    return _sweep(without_gaps(x), signs=None)


def gradient(x: Tensor, upstream: Tensor) -> Tensor:
    return torch.sign(x, out=torch.empty_like(x)).mul_(upstream)


def cost_and_gradient(x: Tensor) -> tuple[Tensor, Tensor]:
    x = without_gaps(x)
    signs = torch.empty_like(x)
    return _sweep(x, signs), signs


def _sweep(x: Tensor, signs: Tensor | None) -> Tensor:
    cost_type = COST_TYPES[x.dtype]
    # A row for each thread, unless that would make the buffer more than a fraction of x.
    height = max(1, min(torch.get_num_threads(), x.numel() // (4 * ROW_LENGTH)))
    pieces = _pieces(x, height)
    sign_pieces = None if signs is None else _pieces(signs, height)
    buffer = x.new_empty(0, dtype=cost_type)
    row_sums = []
    for piece in pieces:
        if buffer.shape != piece.shape:
            buffer.resize_(piece.shape)
        if piece.dtype == cost_type:
            torch.abs(piece, out=buffer)
        else:
            buffer.copy_(piece).abs_()
        row_sums.append(buffer.sum(1))
        if sign_pieces is not None:
            torch.sign(piece, out=next(sign_pieces))
    return torch.cat(row_sums).sum(dtype=torch.float64).to(cost_type)


def _pieces(tensor: Tensor, height: int) -> Iterator[Tensor]:
    """The tensor's memory as matrices of `height` rows, then one row of what is left."""
    flat = in_memory_order(tensor)
    count = len(flat) // (height * ROW_LENGTH)
    whole = count * height * ROW_LENGTH
    yield from flat[:whole].view(count, height, ROW_LENGTH).unbind()
    yield flat[whole:].unsqueeze(0)
