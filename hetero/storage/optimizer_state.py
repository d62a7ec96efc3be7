"""Optimizer state as dense, named tensors, which is all that a safetensors file holds.

An entry is `<parameter>/<entry>`. A Python number adds `:number` to that, and a sparse tensor is
stored as `:indices`, `:values` and `:size`.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hetero.compat import sparse_parts


def flatten(state: Mapping[str, Mapping[str, Any]]) -> dict[str, Tensor]:
    flat = {}
    for parameter, entries in state.items():
        for entry, value in entries.items():
            name = f"{parameter}/{entry}"
            if isinstance(value, int | float):
                dtype = torch.int64 if isinstance(value, int) else torch.float64
                flat[f"{name}:number"] = torch.tensor(value, dtype=dtype)
            elif isinstance(value, Tensor) and value.is_sparse:
                flat[f"{name}:indices"], flat[f"{name}:values"] = sparse_parts(value)
                flat[f"{name}:size"] = torch.tensor(value.shape)
            elif value is not None:
                flat[name] = value
    return flat


def unflatten(flat: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    state: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in flat.items():
        parameter, _, rest = name.rpartition("/")
        entry, _, part = rest.partition(":")
        if not part:
            state[parameter][entry] = tensor
        elif part == "number":
            state[parameter][entry] = tensor.item()
        elif part == "indices":
            values, size = (flat[f"{parameter}/{entry}:{other}"] for other in ("values", "size"))
            state[parameter][entry] = torch.sparse_coo_tensor(
                tensor, values, size.tolist(), check_invariants=True
            )
    return dict(state)


def parameter_of(name: str) -> str:
    return name.rpartition("/")[0]
