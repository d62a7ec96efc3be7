"""The parameters that a forward may write to, as `max_norm` does, which replicas must share."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from hetero.worker.state.weights import Weights, is_plain, is_users


class WrittenWeights:
    """A write through `.data` leaves no other trace, so their contents are compared."""

    def __init__(self, weights: Weights) -> None:
        ids = {id(weight) for module in weights.modules.values() for weight in _exposed(module)}
        self._parameters = {k: v for k, v in weights.parameters().items() if id(v) in ids}

    def exist(self) -> bool:
        return bool(self._parameters)

    def checksums(self) -> dict[str, int]:
        tensors = {k: v.detach() for k, v in self._parameters.items() if is_plain(v.detach())}
        sums = [_sum_of_bits(tensor) for tensor in tensors.values()]
        return dict(zip(tensors, torch.stack(sums).tolist() if sums else [], strict=True))

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        return {name: self._parameters[name].detach() for name in names}

    def write(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._parameters[name].copy_(value)


def _exposed(module: nn.Module) -> list[nn.Parameter]:
    """A sparse table is too large to read at each step, unless it is known to rescale its rows."""
    has_own_code = any(map(is_users, module.modules()))
    return [
        weight
        for part in module.modules()
        if getattr(part, "max_norm", None) is not None
        or (has_own_code and not getattr(part, "sparse", False))
        for weight in part.parameters(recurse=False)
        if not nn.parameter.is_lazy(weight)
    ]


def _sum_of_bits(tensor: Tensor) -> Tensor:
    raw = tensor.reshape(-1).view(torch.uint8)
    is_in_words = not (len(raw) % 4 or raw.storage_offset() % 4)
    return (raw.view(torch.int32) if is_in_words else raw).sum(dtype=torch.int32)
