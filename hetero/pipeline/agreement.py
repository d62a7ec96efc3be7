"""Whether two results are the same but for rounding, which depends on batches and devices."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetero.adapters import ragged
from hetero.adapters.types import dtype_name
from hetero.scheduler import Plan
from hetero.spec import PipelineSpec
from hetero.worker.torch_settings import rounds_float32

# How far rounding may take two results apart, as a share of their size.
_TOLERANCES = {"float64": 1e-7, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_MAY_CONVOLVE = re.compile(r":|^(Conv|RNN|LSTM|GRU|hf\.Model|hf\.Generate)")


def agree(one: Any, other: Any, tolerance: float) -> bool:
    ones, others = list(_leaves(one)), list(_leaves(other))
    return len(ones) == len(others) and all(
        _are_close(*pair, tolerance) for pair in zip(ones, others, strict=True)
    )


def tolerance_for(
    spec: PipelineSpec, references: Iterable[str], plans: Iterable[Plan] = ()
) -> float:
    """By the coarsest type on the way, and by the precision in force on the `plans`' GPUs.

    With no plans it is for a trial, which leaves autocast off.
    """
    needed = spec.needed(references)
    modules = [module for module in spec.modules if module.name in needed]
    dtypes = {spec.dtype, *(module.dtype for module in modules if module.dtype)}
    if plans := list(plans):
        dtypes |= spec.autocast_types(needed)
    has_gpu = any(worker.device != "cpu" for plan in plans for worker in plan.workers)
    convolves = any(_MAY_CONVOLVE.search(module.type) for module in modules)
    if "float32" in dtypes and has_gpu and rounds_float32(convolves):
        dtypes.add("float16")
    return max(_TOLERANCES[dtype] for dtype in dtypes)


def _leaves(value: Any) -> Iterator[Any]:
    """Numbers become tensors, and texts and files stay as they are."""
    if ragged.is_jagged(value):
        yield from ragged.parts_of(value)
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    elif isinstance(value, float | np.ndarray | np.floating):
        array = np.asarray(value)
        yield torch.tensor(array) if array.dtype.kind in "biufc" else array.tolist()
    else:
        yield value


def _are_close(one: Any, other: Any, tolerance: float) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return type(one) is type(other) and one == other
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    one, other = one.to_dense(), other.to_dense()
    if not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    tolerance = max(tolerance, _TOLERANCES.get(dtype_name(one.dtype), 0.0))
    wide = torch.complex128 if one.is_complex() else torch.float64
    one, other = one.to(wide), other.to(wide)
    return torch.allclose(one, other, tolerance, tolerance * _typical_size(other), equal_nan=True)


def _typical_size(tensor: Tensor) -> float:
    """The median, since a mask's huge negative numbers would hide everything else."""
    sizes = tensor[tensor.isfinite() & (tensor != 0)].abs()
    return sizes.median().item() if len(sizes) else 0.0
