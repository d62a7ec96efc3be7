"""Moving one tensor to another device, with its gradient coming back the same way."""

from typing import Any

import torch
from torch import Tensor, nn

from hetero.adapters.staging import staging_for
from hetero.adapters.transforms import is_transformed
from hetero.errors import ConversionError

# The CUDA driver sends a host copy of up to 64 KiB inline with its command, so staging one would
# only add calls.
LARGEST_DIRECT_COPY_BYTES = 64 << 10


def transfer(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, through the pinned staging buffers where they help."""
    device = existing_device(device)
    if tensor.is_meta and device.type != "meta":
        raise ConversionError(
            f"cannot move a meta tensor to {device}, as it holds no data; pass a real tensor"
        )
    if _is_worth_staging(tensor, device):
        return _StagedTransfer.apply(tensor, device)
    return tensor.to(device)


def existing_device(device: torch.device) -> torch.device:
    """`device`, with a bare "cuda" resolved to the current GPU; an error if there is none."""
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ConversionError(
            f"cannot use {device}, as torch sees {count} GPU(s) here; "
            "choose another device, or run `hetero doctor` to see what is missing"
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _is_worth_staging(tensor: Tensor, device: torch.device) -> bool:
    return (
        {tensor.device.type, device.type} == {"cpu", "cuda"}
        and not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and tensor.nbytes > LARGEST_DIRECT_COPY_BYTES
        and not is_transformed(tensor)
    )


class _StagedTransfer(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.is_cpu:
            return staging_for(device).upload(tensor)
        return staging_for(tensor.device).download(tensor)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, torch.device], output: Tensor) -> None:
        context.source = inputs[0].device

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return transfer(gradient, context.source), None
