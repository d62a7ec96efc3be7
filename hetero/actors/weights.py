"""The weights that a worker holds, under the names that they have in the whole model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

TensorInfo = tuple[torch.dtype, tuple[int, ...]]
Piece = tuple[str, int, int]
"""A tensor's name, and a range of its elements in row-major order."""


class Shelf:
    """Named tensors that a caller reads and writes piece by piece, never holding one whole."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors

    def describe(self) -> dict[str, TensorInfo]:
        return {name: (each.dtype, tuple(each.shape)) for name, each in self.tensors.items()}

    def read(self, pieces: list[Piece]) -> list[Tensor]:
        return [self.tensors[name].detach().reshape(-1)[start:stop] for name, start, stop in pieces]

    def write(self, pieces: list[Piece], contents: list[Tensor]) -> None:
        for (name, start, stop), elements in zip(pieces, contents, strict=True):
            tensor = self.tensors[name]
            flat = tensor.reshape(-1)
            flat[start:stop] = elements
            if not tensor.is_contiguous():
                tensor.copy_(flat.view(tensor.shape))

    @classmethod
    def empty(cls, infos: Mapping[str, TensorInfo]) -> "Shelf":
        return cls(
            {name: torch.empty(shape, dtype=dtype) for name, (dtype, shape) in infos.items()}
        )


class Weights:
    """Modules by their prefix in the model's `state_dict`, and what is done to all of them."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.modules = modules
        self._training = False

    @property
    def shelf(self) -> Shelf:
        """The tensors of the `state_dict`."""
        state: dict[str, Any] = {}
        for prefix, module in self.modules.items():
            module.state_dict(destination=state, prefix=_dotted(prefix))
        return Shelf({name: each for name, each in state.items() if isinstance(each, Tensor)})

    def parameters(self) -> dict[str, nn.Parameter]:
        """Each once, under the first of its names."""
        named: dict[int, tuple[str, nn.Parameter]] = {}
        for prefix, module in self.modules.items():
            for name, parameter in module.named_parameters(prefix):
                named.setdefault(id(parameter), (name, parameter))
        return dict(named.values())

    def buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for prefix, module in self.modules.items()
            for name, buffer in module.named_buffers(prefix)
        }

    def set_buffers(self, values: Mapping[str, Tensor]) -> None:
        for name, buffer in self.buffers().items():
            if buffer.shape != values[name].shape:
                buffer.resize_(values[name].shape)
            buffer.copy_(values[name])

    def count(self) -> tuple[int, int]:
        """How many trainable parameters, and how many buffers."""
        return sum(each.requires_grad for each in self.parameters().values()), len(self.buffers())

    def gradients(self) -> dict[str, Tensor | None]:
        return {name: parameter.grad for name, parameter in self.parameters().items()}

    def gradient_norms(self) -> dict[str, float]:
        norms = {}
        for name, gradient in self.gradients().items():
            if gradient is not None:
                values = gradient.coalesce().values() if gradient.is_sparse else gradient
                wide = torch.promote_types(values.dtype, torch.float32)
                norms[name] = torch.linalg.vector_norm(values, dtype=wide).item()
        return norms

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


def _dotted(prefix: str) -> str:
    return f"{prefix}." if prefix else ""
