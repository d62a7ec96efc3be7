"""The weights that a worker holds, under the names that they have in the whole model."""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hetero.storage.state_dicts import ChunkedStateDict, TensorInfo, chunks
from hetero.storage.tensor_file import bytes_of

ELSEWHERE = "is_elsewhere"
"""The attribute that marks a weight whose data lies on another worker."""

_WRITTEN = "_hetero_written"


class Weights:
    """Modules by their prefix in the model's `state_dict`, and what is done to all of them.

    It leaves out those of their weights that lie elsewhere.
    """

    def __init__(self, modules: Mapping[str, nn.Module] | None = None) -> None:
        self.replace(modules or {})

    def replace(self, modules: Mapping[str, nn.Module]) -> None:
        self.modules = modules
        self._training = False

    def state_dict(self) -> ChunkedStateDict:
        state: dict[str, Any] = {}
        for prefix, module in self.modules.items():
            module.state_dict(destination=state, prefix=_dotted(prefix), keep_vars=True)
        tensors = {name: each for name, each in state.items() if isinstance(each, Tensor)}
        return ChunkedStateDict({k: v.detach() for k, v in tensors.items() if not is_elsewhere(v)})

    def digest(self) -> dict[str, int]:
        """A checksum of each weight, taken in pieces."""
        state, sums = self.state_dict(), defaultdict[str, int](int)
        for chunk in chunks(state.describe()):
            for piece, tensor in zip(chunk, state.read(chunk), strict=True):
                sums[piece[0]] = zlib.crc32(bytes_of(tensor.cpu()), sums[piece[0]])
        return dict(sums)

    def parameters(self) -> dict[str, nn.Parameter]:
        """Each once, under the first of its names."""
        named: dict[int, tuple[str, nn.Parameter]] = {}
        for prefix, module in self.modules.items():
            for name, parameter in module.named_parameters(prefix):
                named.setdefault(id(parameter), (name, parameter))
        return {name: each for name, each in named.values() if not is_elsewhere(each)}

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.parameters().items() if each.requires_grad}

    def describe_trainable(self) -> dict[str, TensorInfo]:
        return ChunkedStateDict(self.trainable()).describe()

    def buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for prefix, module in self.modules.items()
            for name, buffer in module.named_buffers(prefix)
            if not is_elsewhere(buffer)
        }

    def set_buffers(self, values: Mapping[str, Tensor]) -> None:
        for name, buffer in self.buffers().items():
            if buffer.shape != values[name].shape:
                buffer.resize_(values[name].shape)
            buffer.copy_(values[name])

    def take_writes(self) -> dict[str, float]:
        """How the sums changed of those that dry runs have written to, since the last asking."""
        weights = (self.parameters() | self.buffers()).items()
        return {name: vars(e).pop(_WRITTEN) for name, e in weights if _WRITTEN in vars(e)}

    def count(self) -> tuple[int, int]:
        """How many trainable parameters, and how many buffers."""
        return len(self.trainable()), len(self.buffers())

    def gradients(self) -> dict[str, Tensor | None]:
        return {name: parameter.grad for name, parameter in self.parameters().items()}

    def gradient_norms(self) -> dict[str, float]:
        gradients = self.gradients().items()
        return {name: norm_of(each) or 0.0 for name, each in gradients if each is not None}

    def set_gradients(self, gradients: Mapping[str, Tensor | None]) -> None:
        """Parameters that are not named lose their gradient."""
        for name, parameter in self.parameters().items():
            gradient = gradients.get(name)
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)

    def set_training(self, training: bool) -> None:
        if training != self._training:
            self._training = training
            for module in self.modules.values():
                module.train(training)


def is_elsewhere(weight: Tensor) -> bool:
    return getattr(weight, ELSEWHERE, False)


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) is Tensor and is_dense


def note_write(weight: Tensor, before: Tensor, after: Tensor) -> None:
    """For `Weights.take_writes`."""
    old, new = (
        e.real.sum(dtype=torch.float64).item() if is_plain(e) else 0.0 for e in (before, after)
    )
    vars(weight)[_WRITTEN] = vars(weight).get(_WRITTEN, 0.0) + new - old


def norm_of(gradient: Tensor, order: float = 2.0) -> float | None:
    """None if it has no elements."""
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    wide = torch.promote_types(values.dtype, torch.float32)
    return torch.linalg.vector_norm(values, order, dtype=wide).item() if values.numel() else None


def _dotted(prefix: str) -> str:
    return f"{prefix}." if prefix else ""
