"""Running CPU-only code on tensors of any device, through temporary copies."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hetero.adapters.layout import in_memory_order
from hetero.adapters.nested import map_tensors
from hetero.adapters.rule import adapt
from hetero.errors import ConversionError, InputError, summarize


@dataclass(frozen=True, eq=False)
class Const:
    tensor: Tensor


def const(tensor: Any) -> Any:
    """Marks a tensor, or each one in a nested value, as not to be copied back by exec_via_cpu."""
    return tensor if isinstance(tensor, Const) else map_tensors(Const, tensor)


def exec_via_cpu(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` with CPU copies of the tensors in its arguments, and returns its result.

    What it changes in a copy is written back, unless the tensor was marked with `const`. If it
    raises, or any write is refused, nothing is written. Given only a function that takes
    arguments, this is a decorator.
    """
    if not callable(function):
        raise InputError(
            f"exec_via_cpu got a value of type '{type(function).__qualname__}' to call; "
            "pass a function first, then its arguments"
        )
    if args or kwargs or _takes_no_arguments(function):
        return _call_on_copies(function, args, kwargs)

    @functools.wraps(function)
    def via_cpu(*args: Any, **kwargs: Any) -> Any:
        return _call_on_copies(function, args, kwargs)

    return via_cpu


def apply_(tensor: Tensor, function: Callable[[Any], Any]) -> Tensor:
    """Replaces each element by `function(element)`, in row-major order, and returns `tensor`.

    None leaves an element as it is. If the function raises, the tensor is unchanged.
    """
    if not isinstance(tensor, Tensor) or not callable(function):
        raise InputError(
            f"apply_ got a '{type(tensor).__qualname__}' and a '{type(function).__qualname__}'; "
            "pass a tensor, then a function"
        )
    elements = adapt(tensor.detach(), "cpu").flatten().tolist()
    results = [old if (new := function(old)) is None else new for old in elements]
    try:
        values = torch.tensor(results, dtype=tensor.dtype, device="cpu").view(tensor.shape)
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ConversionError(
            f"apply_'s function returned a value that a {tensor.dtype} element cannot hold "
            f"({summarize(error)}); return one number that fits, or None"
        ) from None
    _write_back("apply_", [(tensor, values)])
    return tensor


def _takes_no_arguments(function: Callable[..., Any]) -> bool:
    try:
        return not inspect.signature(function).parameters
    except ValueError:  # torch's own functions have no signature
        return False


def _call_on_copies(function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    copies: dict[int, Tensor] = {}
    writable: dict[int, tuple[Tensor, Tensor]] = {}  # each tensor, and its values before the call

    def on_cpu(argument: Tensor | Const) -> Tensor:
        tensor = argument.tensor if isinstance(argument, Const) else argument
        if tensor.is_cpu:
            return tensor
        key = id(tensor)
        if key not in copies:
            copies[key] = adapt(tensor, "cpu")
        if argument is tensor and key not in writable:
            writable[key] = tensor, copies[key].detach().clone()
        return copies[key]

    args, kwargs = map_tensors(on_cpu, (args, kwargs), strict=False, leaves=(Tensor, Const))
    result = function(*args, **kwargs)
    # Compare values, since a write through NumPy or a pointer leaves the version counter alone.
    # Skipping the unchanged also stops a view that was only read from undoing a write to its base.
    changed = [
        (tensor, copies[key])
        for key, (tensor, before) in writable.items()
        if not _same_bits(copies[key], before)
    ]
    _write_back("exec_via_cpu", changed)
    return result


def _same_bits(first: Tensor, second: Tensor) -> bool:
    def as_bytes(tensor: Tensor) -> Tensor:
        flat = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
        return in_memory_order(flat).view(torch.uint8)

    return first.shape == second.shape and torch.equal(as_bytes(first), as_bytes(second))


def _write_back(caller: str, writes: list[tuple[Tensor, Tensor]]) -> None:
    """Copy values into tensors: all of them, or none if any write must be refused."""
    for target, values in [_checked_write(caller, *write) for write in writes]:
        target.copy_(adapt(values, target.device))


def _checked_write(caller: str, target: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    refusal = f"{caller} cannot overwrite a {target.dtype} tensor of shape {list(target.shape)}"
    if target.requires_grad and torch.is_grad_enabled():
        raise InputError(
            f"{refusal}, as it requires grad and autograd may need its values; pass a detached "
            "clone, mark it const() for exec_via_cpu, or call under torch.no_grad()"
        )
    if values.shape != target.shape:
        raise InputError(
            f"{refusal}, as the function changed its shape to {list(values.shape)}; "
            "return the new tensor instead"
        )
    if target.layout != torch.strided:
        return target, values
    # Along an expanded dimension all elements are one place in memory, which takes one value.
    distinct = values
    for dimension, size in enumerate(target.shape):
        if size > 1 and target.stride(dimension) == 0:
            target, distinct = target.narrow(dimension, 0, 1), distinct.narrow(dimension, 0, 1)
    if distinct is not values and not _same_bits(distinct.expand_as(values), values):
        raise InputError(
            f"{refusal}, as it is expanded and elements that share memory got different values; "
            "pass a clone of it"
        )
    return target, distinct
