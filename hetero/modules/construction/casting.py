"""Gives a module a floating type, and spares the weights that `Module.to(dtype)` would damage."""

import copy
import re
from collections.abc import Iterator
from fnmatch import translate
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

_TRANSFORMERS = "transformers.models."


def cast_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Complex weights, FP8 weights and their scales stay as they are.

    In a 16-bit type, a transformers model keeps in float32 what `from_pretrained` would.
    """
    exempt = [(tensor, tensor.dtype) for part in module.modules() for tensor in _uncastable(part)]
    if dtype.itemsize == 2:
        exempt = [*((tensor, torch.float32) for tensor in _kept_wide(module, dtype)), *exempt]
    if not exempt:
        module.to(dtype)  # which a class may override
        return
    types = {id(tensor): own for tensor, own in exempt}
    module._apply(
        lambda tensor: (
            tensor.to(types.get(id(tensor), dtype)) if tensor.is_floating_point() else tensor
        )
    )


def is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize == 1


def _uncastable(module: nn.Module) -> list[Tensor]:
    weights = _weights(module, recurse=False)
    has_fp8 = any(map(is_fp8, weights.values()))
    return [
        weight
        for name, weight in weights.items()
        if weight.is_complex() or is_fp8(weight) or (has_fp8 and "scale" in name)
    ]


def _kept_wide(module: nn.Module, dtype: torch.dtype) -> Iterator[Tensor]:
    own_classes = [kind for kind in type(module).__mro__ if _is_transformers_own(kind)]
    if own_classes and hasattr(module, "_get_dtype_plan"):
        yield from _kept_by_model(module, own_classes[0], dtype)
        return
    if own_classes:  # a rotary embedding that was taken out of its model
        yield from (buffer for name, buffer in module.named_buffers() if "inv_freq" in name)
    for child in module.children():
        yield from _kept_wide(child, dtype)


def _is_transformers_own(kind: type) -> bool:
    """Each family's abstract class, such as `LlamaPreTrainedModel`, builds nothing."""
    is_abstract = kind.__name__.lower().endswith("pretrainedmodel")
    return kind.__module__.startswith(_TRANSFORMERS) and not is_abstract


def _kept_by_model(model: Any, kind: Any, dtype: torch.dtype) -> Iterator[Tensor]:
    """What the class names as such, and what its constructor makes in float32 whatever the type."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        empty = _weights(kind._from_config(copy.deepcopy(model.config), dtype=dtype))
    patterns = [translate(f"*{pattern}*") for pattern in model._get_dtype_plan(dtype)]
    for name, weight in _weights(model).items():
        is_built_wide = name in empty and empty[name].dtype is torch.float32
        if is_built_wide or any(re.match(pattern, name) for pattern in patterns):
            yield weight


def _weights(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters("", recurse), module.named_buffers("", recurse)))
