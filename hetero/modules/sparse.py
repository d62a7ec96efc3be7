"""A table's sparse gradient, with the rows of repeated ids summed."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hetero.compat import sparse_parts


def coalesced(gradient: Tensor) -> Tensor:
    """As `gradient.coalesce()`, and several times as quick on the CPU. Rows add up in order."""
    is_table = gradient.sparse_dim() == gradient.dense_dim() == 1 and gradient.is_floating_point()
    indices, values = sparse_parts(gradient)
    if gradient.is_coalesced() or not (is_table and gradient.is_cpu and len(values)):
        return gradient.coalesce()
    ids = indices[0].numpy()
    # Each id carries its place in its low bits, since NumPy's quick sort is not stable.
    bits = len(ids).bit_length()
    keys = np.sort(ids << bits | np.arange(len(ids)))
    rows, places = keys >> bits, keys & ((1 << bits) - 1)
    starts = np.concatenate([[True], rows[1:] != rows[:-1]]).nonzero()[0]
    sums = functional.embedding_bag(
        torch.from_numpy(places), values, torch.from_numpy(starts), mode="sum"
    )
    indices = torch.from_numpy(rows[starts])[None]
    return torch.sparse_coo_tensor(
        indices, sums, gradient.shape, is_coalesced=True, check_invariants=False
    )
