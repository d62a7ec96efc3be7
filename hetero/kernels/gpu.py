"""The L1 cost on a GPU. Nothing here waits for the GPU, so CUDA graphs can capture it."""

import functools

import torch
from torch import Tensor

from hetero.adapters.layout import without_gaps
from hetero.adapters.types import dtype_name
from hetero.errors import KernelError
from hetero.kernels.compiler import TILE_BYTES, compile_kernel
from hetero.kernels.driver import LoadedKernels
from hetero.kernels.types import COST_TYPES

# Several waves of blocks on the largest GPU, so that none idles for long at the end, yet few enough
# for one block to add their partial sums. Being the same on every GPU, it keeps the sum the same.
MOST_BLOCKS = 8192

_OPERATIONS = ("cost", "gradient", "cost_and_gradient", "total")


def load_kernel(device: torch.device | str) -> None:
    """Compile the kernel and load it on a GPU now, so that a failure shows before the first use."""
    device = torch.device(device)
    count = torch.cuda.device_count()
    if device.type != "cuda" or (device.index or 0) >= count:
        raise KernelError(
            f"the L1 kernel cannot be loaded on {device}, as torch sees {count} GPU(s) here; "
            "name one of them, or run `hetero doctor` to see what is missing"
        )
    _kernels_on(torch.cuda.current_device() if device.index is None else device.index)


def architecture_of(device_index: int) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device_index))


def cost(x: Tensor) -> Tensor:
    return _sum_with("cost", without_gaps(x))


def gradient(x: Tensor, upstream: Tensor) -> Tensor:
    x = without_gaps(x)
    result = torch.empty_like(x)
    # The kernel reads the upstream gradient on the GPU: asking for its value would wait for it.
    upstream = upstream.to(x.device, COST_TYPES[x.dtype])
    _launch("gradient", x, _block_count(x), x, x.numel(), upstream, result)
    return result


def cost_and_gradient(x: Tensor) -> tuple[Tensor, Tensor]:
    x = without_gaps(x)
    signs = torch.empty_like(x)
    return _sum_with("cost_and_gradient", x, signs), signs


def _sum_with(operation: str, x: Tensor, *outputs: Tensor) -> Tensor:
    blocks = _block_count(x)
    # From torch's allocator, which reuses memory only in stream order and knows about graphs.
    partials = x.new_empty(blocks, dtype=torch.float64)
    total = x.new_empty((), dtype=COST_TYPES[x.dtype])
    _launch(operation, x, blocks, x, x.numel(), partials, total, *outputs)
    if blocks > 1:
        _launch("total", x, 1, partials, blocks, total)
    return total


def _block_count(x: Tensor) -> int:
    tiles = (x.nbytes + TILE_BYTES - 1) // TILE_BYTES
    return min(max(tiles, 1), MOST_BLOCKS)


def _launch(operation: str, x: Tensor, blocks: int, *arguments: Tensor | int) -> None:
    _kernels_on(x.get_device()).launch(_kernel_name(operation, x.dtype), blocks, *arguments)


@functools.cache
def _kernel_name(operation: str, dtype: torch.dtype) -> str:
    return f"{operation}_{dtype_name(dtype)}"


@functools.cache
def _kernels_on(device_index: int) -> LoadedKernels:
    names = [_kernel_name(operation, dtype) for operation in _OPERATIONS for dtype in COST_TYPES]
    return LoadedKernels(device_index, compile_kernel(architecture_of(device_index)), names)
