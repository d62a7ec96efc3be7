"""Puts a module's Linear and expert weights into 8 bits, in place.

A layer keeps its identity and gains a subclass, as with torch's own parametrizations. In the place
of `weight` it has the parameters `weight_scale` and `weight_int8`. Its attribute `weight`, and that
key of its `state_dict`, are an `Int8Weight`, so readers and files know only floats.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hetero.compat import tree_leaves
from hetero.errors import SpecError
from hetero.modules.experts.routing import has_usual_forward, is_experts, route, stacks_of
from hetero.modules.hf.lora import is_of_adapters
from hetero.modules.int8.products import linear
from hetero.modules.int8.weights import (
    ROW_END,
    Int8Weight,
    dequantize,
    quantize,
    quantize_as_tables,
    sizes_of,
)
from hetero.spec import ModuleSpec, PipelineSpec

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_SCALE, _INT8 = "_scale", "_int8"


class _Layout(NamedTuple):
    """Of a kind of layer. `forward` is None where it has its own, which then reads the weights."""

    names: tuple[str, ...] = ()
    is_transposed: bool = False  # its outputs lie along the last axis
    forward: Callable[..., Tensor] | None = None
    is_table: bool = False  # its values are held as `quantize_as_tables` gives them


def quantized(built: nn.Module, module: ModuleSpec, spec: PipelineSpec) -> nn.Module:
    """As the spec asks. A weight that is tied to one of another kind, such as a table, stays."""
    if module.quantize is None:
        return built
    layers = _layers_of(built)
    if not layers:
        raise SpecError.at(
            f"modules.{module.name}.quantize",
            f"{module.type} has no Linear or expert weights of its own to quantize; drop quantize",
        )
    if spec.optimizer is not None:
        layers = {
            layer: layout
            for layer, layout in layers.items()
            if not any(getattr(layer, name).requires_grad for name in layout.names)
        }
    if not layers:
        raise SpecError.at(
            f"modules.{module.name}.quantize",
            "the optimizer would train its weights, which 8 bits cannot hold; "
            "add `frozen: true`, or drop quantize",
        )
    # A weight's id stays its own for as long as a later layer holds it.
    made: dict[tuple[int, bool], list[nn.Parameter]] = {}
    for layer, layout in layers.items():
        for name in layout.names:
            weight: Any = layer._parameters.pop(name)
            if (key := (id(weight), layout.is_transposed)) not in made:
                made[key] = _parameters_for(weight.detach(), layout)
            # The scale is first, since models take their first parameter's type for their own.
            for suffix, parameter in zip((_SCALE, _INT8), made[key], strict=True):
                layer.register_parameter(name + suffix, parameter)
        kind: Any = type(layer)
        layer.__class__ = _class_for(kind, layout)
    return built


def bytes_spared(root: nn.Module) -> int:
    """How much larger its weights are as floats."""
    weights = dict(root.named_parameters())
    return sum(
        scale.nbytes * (sizes_of(values)[1] - 1) - values.nbytes
        for name, values in weights.items()
        if name.endswith(_INT8)
        and (scale := weights.get(name.removesuffix(_INT8) + _SCALE)) is not None
    )


def _layers_of(root: nn.Module) -> dict[nn.Module, _Layout]:
    layouts = {layer: _layout_of(layer) for layer in root.modules() if not is_of_adapters(layer)}
    weights = {
        layer: [layer._parameters.get(name) for name in layout.names]
        for layer, layout in layouts.items()
    }
    other_uses = Counter(map(id, tree_leaves([vars(layer) for layer in layouts])))
    other_uses.subtract(id(weight) for own in weights.values() for weight in own)

    def is_suitable(weight: Any) -> bool:
        is_float = type(weight) is nn.Parameter and weight.dtype in _FLOATS and weight.numel() > 0
        return is_float and not other_uses[id(weight)]

    return {
        layer: layouts[layer]
        for layer, own in weights.items()
        if own and all(map(is_suitable, own))
    }


def _layout_of(layer: Any) -> _Layout:
    """transformers' classes are known by name, so that it need not be imported."""
    if isinstance(layer, nn.Linear):
        is_plain = type(layer).forward is nn.Linear.forward
        return _Layout(("weight",), False, _linear_forward if is_plain else None)
    if (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return _Layout(("weight",), True, _linear_forward)
    if is_experts(layer):
        forward = _experts_forward if has_usual_forward(layer) else None
        return _Layout(stacks_of(layer), layer.is_transposed, forward, is_table=True)
    return _Layout()


def _parameters_for(weight: Tensor, layout: _Layout) -> list[nn.Parameter]:
    rows = weight.mT if layout.is_transposed else weight
    if weight.is_meta or hasattr(weight.untyped_storage(), "is_hollow"):
        # In a partial build, to read a hollow weight would make it real. A copy stays hollow.
        values, scale = rows.to(torch.int8), rows[..., 0].clone()
        if layout.is_table:
            column = rows.mT[..., :1]
            values = column.expand(-1, -1, rows.shape[-2] + ROW_END).to(torch.uint8)
    else:
        values, scale = quantize_as_tables(rows) if layout.is_table else quantize(rows)
    return [nn.Parameter(tensor, requires_grad=False) for tensor in (scale, values)]


@functools.cache
def _class_for(original: Any, layout: _Layout) -> Any:
    def read(name: str) -> property:
        def get(layer: nn.Module) -> Tensor:
            values, scale = _held(layer, name)
            if torch.compiler.is_compiling() or type(values) is not nn.Parameter:  # or is remote
                return dequantize(values, scale, layout.is_transposed)
            return Int8Weight(values, scale, layout.is_transposed)

        return property(get)

    def save(layer: nn.Module, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name in layout.names:
            destination[prefix + name] = Int8Weight(*_held(layer, name), layout.is_transposed)
        original._save_to_state_dict(layer, destination, prefix, keep_vars)
        for name in layout.names:
            del destination[prefix + name + _SCALE], destination[prefix + name + _INT8]

    members: dict[str, Any] = {name: read(name) for name in layout.names}
    members |= {"_save_to_state_dict": save, "__module__": __name__}
    if layout.forward is not None:
        members["forward"] = layout.forward
    return type(original.__name__, (original,), members)


def _held(layer: nn.Module, name: str) -> tuple[Tensor, Tensor]:
    return getattr(layer, name + _INT8), getattr(layer, name + _SCALE)


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    return linear(input, self.weight_int8, self.weight_scale, self.bias)


def _experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    def project(rows: Tensor, name: str, experts: Tensor) -> Tensor:
        return linear(rows, *_held(self, name), None, experts)

    return route(self, project, hidden_states, top_k_index, top_k_weights)
