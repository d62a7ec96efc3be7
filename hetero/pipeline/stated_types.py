"""A server's answers and a job's files keep their types, whether or not the spec has `autocast`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hetero.adapters import map_tensors
from hetero.modules import Blueprint


class StatedTypes:
    """Casts outputs that autocast has lowered to the blueprint's types, or else the pipeline's."""

    def __init__(self, blueprint: Blueprint) -> None:
        spec = blueprint.spec
        names = [name for name in spec.outputs if spec.autocast_types([name])]
        known = blueprint.outputs() if names else {}
        self.lowered = {name: known[name][0] or spec.dtype for name in names}

    def __call__(self, outputs: Any) -> Any:
        """Anything but a run's outputs, such as its error, passes through."""
        if not (self.lowered and isinstance(outputs, dict)):
            return outputs
        return outputs | {
            name: map_tensors(partial(_cast, dtype), outputs[name], strict=False)
            for name, dtype in self.lowered.items()
            if name in outputs
        }


def _cast(dtype: str, tensor: Tensor) -> Tensor:
    is_low = tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.to(getattr(torch, dtype)) if is_low else tensor
