"""The weights that a worker holds, under the names that they have in the whole model."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hetero.modules.hf.lora import is_of_adapters
from hetero.modules.int8.weights import Int8Weight
from hetero.storage.state_dicts import ChunkedStateDict, TensorInfo
from hetero.storage.weight_checks import checksums_of

ELSEWHERE = "is_elsewhere"
"""The attribute that marks a weight whose data lies on another worker."""

EXTRA_STATE = "_extra_state"
"""How torch's key for it ends."""

Write = Literal["weight", "rescaling", "attribute"]

_WRITTEN = "_hetero_written"
_LIBRARIES = ("torch", "transformers", "hetero", "builtins", "abc", "typing")


class Weights:
    """Modules by their prefix in the model's `state_dict`, and what is done to all of them.

    It leaves out those of their weights that lie elsewhere.
    """

    def __init__(self, modules: Mapping[str, nn.Module] | None = None) -> None:
        self.replace(modules or {})

    def replace(self, modules: Mapping[str, nn.Module]) -> None:
        self.modules = modules
        self._training = False
        self._frozen: Collection[str] = ()

    def state_dict(self) -> ChunkedStateDict:
        """Without extra state, which only its module can take in."""
        tensors = self._saved_tensors().items()
        return ChunkedStateDict({k: v.detach() for k, v in tensors if not k.endswith(EXTRA_STATE)})

    def digest(self) -> dict[str, int]:
        """A checksum of each weight, taken in pieces."""
        tensors = self._saved_tensors().items()
        filled = {k: _elements(v) for k, v in tensors if not (is_lazy(v) or v.is_meta)}
        return checksums_of(ChunkedStateDict(filled))

    def parameters(self) -> dict[str, nn.Parameter]:
        """Each once, under the first of its names."""
        named: dict[int, tuple[str, nn.Parameter]] = {}
        for prefix, module in self.modules.items():
            for name, parameter in module.named_parameters(prefix):
                named.setdefault(id(parameter), (name, parameter))
        return {name: weight for name, weight in named.values() if not is_elsewhere(weight)}

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.parameters().items() if weight.requires_grad}

    def describe_trainable(self) -> dict[str, TensorInfo]:
        return ChunkedStateDict(self.trainable()).describe()

    def buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for prefix, module in self.modules.items()
            for name, buffer in module.named_buffers(prefix)
            if not is_elsewhere(buffer)
        }

    def buffer_names(self) -> list[str]:
        return [
            name
            for name, value in self._saved_tensors().items()
            if not isinstance(value, nn.Parameter | Int8Weight)
        ]

    def set_buffers(self, values: Mapping[str, Tensor]) -> None:
        for name, buffer in self.buffers().items():
            if buffer.shape != values[name].shape:
                buffer.resize_(values[name].shape)
            buffer.copy_(values[name])

    def take_writes(self) -> dict[str, Write]:
        """What dry runs have written to, since the last asking."""
        weights = (self.parameters() | self.buffers()).items()
        writes = {
            name: vars(weight).pop(_WRITTEN) for name, weight in weights if _WRITTEN in vars(weight)
        }
        for prefix, root in self.modules.items():
            for path, part in root.named_modules(prefix=prefix):
                writes |= {f"{path}.{key}": "attribute" for key in vars(part).pop(_WRITTEN, ())}
        return writes

    def count(self) -> tuple[int, int]:
        """How many trainable parameters, and how many buffers."""
        return len(self.trainable()), len(self.buffers())

    def gradients(self) -> dict[str, Tensor | None]:
        return {name: parameter.grad for name, parameter in self.parameters().items()}

    def gradient_norms(self) -> dict[str, float]:
        gradients = self.gradients().items()
        present = {name: gradient for name, gradient in gradients if gradient is not None}
        return dict(zip(present, numbers_in(map(norm_of, present.values())), strict=True))

    def drop_gradients(self) -> None:
        for parameter in self.parameters().values():
            parameter.grad = None

    def set_training(self, training: bool) -> None:
        if training != self._training:
            self._training = training
            for name, module in self.modules.items():
                module.train(training and name not in self._frozen)

    def freeze(self, names: Collection[str]) -> None:
        """These modules stay in eval mode, in which a batch norm keeps its statistics."""
        self.set_training(False)
        self._frozen = names

    def _saved_tensors(self) -> dict[str, Tensor]:
        state: dict[str, Any] = {}
        for prefix, module in self.modules.items():
            module.state_dict(destination=state, prefix=prefix and f"{prefix}.", keep_vars=True)
        return {k: v for k, v in state.items() if isinstance(v, Tensor) and not is_elsewhere(v)}


def is_users(module: nn.Module) -> bool:
    """Whether its class has code of which hetero knows nothing."""
    kind: type = type(module)
    return _is_users_class(kind) and not is_of_adapters(module)


@cache
def _is_users_class(kind: type) -> bool:
    return any(base.__module__.partition(".")[0] not in _LIBRARIES for base in kind.__mro__)


def is_elsewhere(weight: Tensor) -> bool:
    return getattr(weight.int8 if isinstance(weight, Int8Weight) else weight, ELSEWHERE, False)


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) is Tensor and is_dense


def note_write(weight: Tensor, kind: Write = "weight") -> None:
    """For `Weights.take_writes`."""
    if vars(weight).get(_WRITTEN) != "weight":
        vars(weight)[_WRITTEN] = kind


def note_attribute(module: nn.Module, key: str) -> None:
    vars(module)[_WRITTEN] = {*vars(module).get(_WRITTEN, ()), key}


def norm_of(gradient: Tensor, order: float = 2.0) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    wide = torch.promote_types(values.dtype, torch.float32)
    if not values.numel():
        return torch.zeros((), device=values.device)
    return torch.linalg.vector_norm(values, order, dtype=wide)


def numbers_in(scalars: Iterable[Tensor]) -> list[float]:
    """With one wait for the device."""
    parts = list(scalars)
    if len({part.device for part in parts}) > 1:
        parts = [part.to(parts[0].device) for part in parts]
    return torch.stack(parts).real.tolist() if parts else []


def _elements(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        return tensor.detach().to_sparse().coalesce().values()
    return tensor.int_repr() if tensor.is_quantized else tensor.detach()
