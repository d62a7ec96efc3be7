"""Attributes that are views of a weight, and must stay views of it once it has moved."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from hetero.compat import storage_id
from hetero.errors import SpecError
from hetero.spec.device_maps import dotted
from hetero.split.sharing.attributes import plain_attributes
from hetero.split.sharing.changes import parts_of


def views_in(model: nn.Module, moving: Iterable[Mapping[str, Tensor]]) -> dict[int, list[Tensor]]:
    """By the id of the weight whose memory they share."""
    owners: defaultdict[int, set[int]] = defaultdict(set)
    for weights in moving:
        for weight in weights.values():
            owners[storage_id(weight)].add(id(weight))
    registered = set(map(id, (*model.parameters(), *model.buffers())))
    views = defaultdict(list)
    for path, module in model.named_modules():
        for name, value in plain_attributes(module).items():
            for part in parts_of(value, (nn.Module, np.ndarray)):
                is_plain = type(part) is Tensor and part.layout is torch.strided
                if not is_plain or id(part) in registered or storage_id(part) not in owners:
                    continue
                owner, *others = owners[storage_id(part)]
                if others:
                    raise SpecError(
                        f"'{dotted(path, name)}' shares memory with several weights, which move "
                        "apart; clone it, or leave their modules in the caller",
                        dotted(path, name),
                    )
                views[owner].append(part)
    return views
