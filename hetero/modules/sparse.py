"""A table's sparse gradient, with the rows of repeated ids summed."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hetero.compat import sparse_parts


def coalesced(gradient: Tensor) -> Tensor:
    """As `gradient.coalesce()`, to the bit, and several times as quick on the CPU."""
    is_table = gradient.sparse_dim() == gradient.dense_dim() == 1 and gradient.is_floating_point()
    indices, values = sparse_parts(gradient)
    if gradient.is_coalesced() or not (is_table and gradient.is_cpu and len(values)):
        return gradient.coalesce()
    ids, places = indices[0].sort()  # it is not stable, so no other gives torch's order of summing
    rows = ids.numpy()
    starts = np.concatenate([[True], rows[1:] != rows[:-1]]).nonzero()[0]
    sums = functional.embedding_bag(places, values, torch.from_numpy(starts), mode="sum")
    indices = torch.from_numpy(rows[starts])[None]
    return torch.sparse_coo_tensor(
        indices, sums, gradient.shape, is_coalesced=True, check_invariants=False
    )
