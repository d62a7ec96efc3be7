"""The adapter rule: the one conversion function, for wrappers in one process and for actors."""

from typing import Any

import torch
from torch import Tensor

from hetero.adapters.nested import map_tensors
from hetero.adapters.transfer import transfer


def adapt(
    value: Any,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    *,
    strict: bool = True,
) -> Any:
    """`value` with every tensor in it on `device`, and every floating one in `dtype`.

    None leaves that property alone. Gradients take the same road backwards. Where nothing differs
    the same object comes back, and a tensor that occurs twice is converted once. An object that
    cannot be looked into is a ConversionError, or passes through with `strict=False`.
    """
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(value, Tensor):
        return _adapt_tensor(value, device, dtype)

    # The original is kept beside its result so that its id cannot be given to another tensor.
    converted: dict[int, tuple[Tensor, Tensor]] = {}

    def adapt_once(tensor: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # torch 2.11 cannot trace `id`
            return _adapt_tensor(tensor, device, dtype)
        if id(tensor) not in converted:
            converted[id(tensor)] = tensor, _adapt_tensor(tensor, device, dtype)
        return converted[id(tensor)][1]

    return map_tensors(adapt_once, value, strict=strict)


def _adapt_tensor(tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None) -> Tensor:
    must_cast = dtype is not None and dtype != tensor.dtype and tensor.is_floating_point()
    if device is None or device == tensor.device:
        return tensor.to(dtype) if must_cast else tensor
    if not must_cast:
        return transfer(tensor, device)
    # Cast on the accelerator's side of the copy, where memory is many times faster.
    if tensor.is_cpu:
        return transfer(tensor, device).to(dtype)
    return transfer(tensor.to(dtype), device)
