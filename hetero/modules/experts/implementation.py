"""hetero's entry in transformers' table of experts implementations, and its use in a model."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hetero.modules.experts.products import product
from hetero.modules.experts.routing import is_experts, route, stacks_of

_NAME, _DEFAULT = "hetero", "auto"
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def use_cpu_kernels(roots: Iterable[nn.Module]) -> None:
    """Unless the user has chosen an implementation, or a quantizer has a table of its own."""
    layers = [layer for root in roots for layer in _experts_in(root)]
    weights = [layer._parameters.get("down_proj") for layer in layers]
    if layers and all(weight is None or weight.dtype in _FLOATS for weight in weights):
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(_NAME, _forward)
        _switch(layers, _DEFAULT, _NAME)


def use_default_kernels(model: nn.Module) -> None:
    _switch(_experts_in(model), _NAME, _DEFAULT)


def lay_out_for_cpu(modules: Iterable[Any]) -> None:
    """Put their inputs' axis first in memory. Names, shapes and values stay as they are."""
    for layer in filter(is_experts, modules):
        if layer.config._experts_implementation == _NAME and not layer.is_transposed:
            for weight in map(layer._parameters.get, stacks_of(layer)):
                if type(weight) is nn.Parameter and weight.is_cpu:
                    weight.data = _transposed(weight.data).mT


def _transposed(stack: Tensor) -> Tensor:
    """torch's quick way of transposing takes only one matrix."""
    result = stack.new_empty(stack.mT.shape)
    for target, matrix in zip(result, stack, strict=True):
        target.copy_(matrix.T)
    return result


def _experts_in(root: nn.Module) -> list[Any]:
    return list(filter(is_experts, root.modules()))


def _switch(layers: list[Any], old: str, new: str) -> None:
    for layer in layers:
        if layer.config._experts_implementation == old:
            layer.config._experts_implementation = {"": new}  # and not that of its sub-configs


def _forward(
    layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if not hidden_states.is_cpu or torch.compiler.is_compiling() or layer._is_expert_parallel:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        return ALL_EXPERTS_FUNCTIONS[_DEFAULT](layer, hidden_states, top_k_index, top_k_weights)

    def project(rows: Tensor, name: str, experts: Tensor) -> Tensor:
        stack = getattr(layer, name)
        return product(rows, stack if layer.is_transposed else stack.mT, experts)

    return route(layer, project, hidden_states, top_k_index, top_k_weights)
