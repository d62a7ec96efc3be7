"""A spec as plain PyTorch in one process. It shares no code with hetero."""

import torch
from torch import nn

from tests.pipeline import modules

_OPERATIONS = {
    "Add": lambda: lambda *terms: sum(terms[1:], terms[0]),
    "Mul": lambda: torch.mul,
    "Scale": lambda factor: lambda x: x * factor,
    "L1Cost": lambda: lambda x: x.abs().sum(),
    "Chunk": lambda chunks, dim: lambda x: x.chunk(chunks, dim),
    "Concat": lambda dim: lambda *parts: torch.cat(parts, dim),
}


class Oracle(nn.Module):
    """Every module in the spec lists its `inputs`."""

    def __init__(self, spec, weights):
        super().__init__()
        self.spec = spec
        self.dtype = getattr(torch, spec.get("dtype", "float32"))
        self.operations = {}
        for module in spec["modules"]:
            kind, args = module["type"], dict(module.get("args", {}))
            if kind in _OPERATIONS:
                self.operations[module["name"]] = _OPERATIONS[kind](**args)
                continue
            if "weight" in args:
                args["weight"] = torch.tensor(args["weight"])
            built = getattr(modules if ":" in kind else nn, kind.rpartition(":")[2])(**args)
            built.to(self._dtype_of(module)).requires_grad_(not module.get("frozen"))
            self.add_module(module["name"], built)
            self.operations[module["name"]] = built
        self.load_state_dict(weights)
        self.eval()

    def forward(self, inputs, wanted=None):
        values = dict(inputs)
        by_name = {module["name"]: module for module in self.spec["modules"]}

        def value_of(reference):
            name, *path = reference.split(".")
            if name not in values:
                module = by_name[name]
                dtype = self._dtype_of(module)
                result = self.operations[name](
                    *[_cast(value_of(r), dtype) for r in module["inputs"]]
                )
                values[name] = _cast(result, self.dtype)
            value = values[name]
            for step in path:
                value = value[int(step) if step.isdigit() else step]
            return value

        return {reference: value_of(reference) for reference in wanted or self.spec["outputs"]}

    def loss(self, batch):
        terms = self(batch, list(self.spec["loss"]))
        return sum(weight * terms[name] for name, weight in self.spec["loss"].items())

    def optimizer(self):
        spec = self.spec["optimizer"]
        trainable = [each for each in self.parameters() if each.requires_grad]
        return getattr(torch.optim, spec["type"])(trainable, **spec["args"])

    def _dtype_of(self, module):
        return getattr(torch, module["dtype"]) if "dtype" in module else self.dtype


def _cast(value, dtype):
    """Always a copy, so that a module that works in place harms nobody."""
    if isinstance(value, dict):
        return {key: _cast(each, dtype) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(_cast(each, dtype) for each in value)
    return value.to(dtype, copy=True) if value.is_floating_point() else value
