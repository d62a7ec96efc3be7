"""What passes between a caller and a worker: the modules themselves, then calls and answers."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hetero.actors.weights import TensorInfo, Weights
from hetero.split.modes import Modes
from hetero.split.shipping import Twins


class Cargo(NamedTuple):
    """Modules by their path, without their hooks, and with weights that are yet to be written."""

    data: bytes
    tensors: list[Tensor]
    parameters: dict[str, TensorInfo]
    buffers: dict[str, TensorInfo]
    hook_tables: int


class Call(NamedTuple):
    """`data` holds the arguments, and the attributes that the caller has changed."""

    run: int
    path: str
    data: bytes
    tensors: list[Tensor]
    modes: Modes
    dtype: torch.dtype | None
    trainable: list[bool]  # for each parameter of the module


class Answer(NamedTuple):
    """`data` holds the result, the changes made to arguments, and those made to attributes."""

    data: bytes
    tensors: list[Tensor]
    overwritten: dict[int, Tensor]  # new values for the call's tensors, by place
    differentiable: list[int]  # the places of the call's tensors that gradients may reach
    buffers: dict[str, tuple[TensorInfo | None, bool]]  # new or reshaped; whether persistent
    random_state: Tensor | None


class Inventory:
    """What one worker holds, listed alike on both sides."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.roots = roots
        self.modules = {
            path: module
            for prefix, root in roots.items()
            for path, module in root.named_modules(prefix=prefix)
        }
        self.paths = {id(module): path for path, module in reversed(self.modules.items())}
        self.parameters = Weights(roots).parameters()
        self.buffers = Weights(roots).buffers()
        self.weights: dict[str, Tensor] = {**self.parameters, **self.buffers}
        self.twins = Twins([*self.modules.values(), *self.weights.values()])
        self._families = {
            path: (
                [self.paths[id(each)] for each in module.modules()],
                list(module.parameters()),
            )
            for path, module in self.modules.items()
        }

    def paths_under(self, path: str) -> list[str]:
        """The module's own path first, then those of its descendants."""
        return self._families[path][0]

    def parameters_under(self, path: str) -> list[nn.Parameter]:
        return self._families[path][1]


def info_of(tensor: Tensor) -> TensorInfo:
    return tensor.dtype, tuple(tensor.shape)
