"""Loading and launching machine code through the CUDA driver, in torch's context and stream."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from hetero.errors import KernelError, summarize
from hetero.kernels.compiler import BLOCK_THREADS, INSTALL_ADVICE


class LoadedKernels:
    """The kernels of one cubin on one GPU, for the life of the process."""

    def __init__(self, device_index: int, cubin: bytes, names: Iterable[str]) -> None:
        self._device_index = device_index
        try:
            from cuda.bindings import driver

            initialized = driver.cuInit(0)
        except (ImportError, OSError, RuntimeError) as error:
            raise KernelError(
                f"the L1 kernel cannot reach the CUDA driver ({summarize(error)}); "
                f"install NVIDIA's driver, and {INSTALL_ADVICE}"
            ) from error
        self._driver = driver
        self._check("loaded", initialized)
        device = self._check("loaded", driver.cuDeviceGet(device_index))
        # The primary context is the one that torch uses, so its memory and streams are valid here.
        self._context = self._check("loaded", driver.cuDevicePrimaryCtxRetain(device))
        module = self._call("loaded", driver.cuModuleLoadData, cubin)
        self._functions = {
            name: self._call("loaded", driver.cuModuleGetFunction, module, name.encode())
            for name in names
        }

    def launch(self, name: str, blocks: int, *arguments: Tensor | int) -> None:
        """Queue a kernel on torch's current stream. Integers and addresses pass as int64."""
        values = tuple([item if isinstance(item, int) else item.data_ptr() for item in arguments])
        packed = values, (ctypes.c_longlong,) * len(values)
        stream = self._driver.CUstream(torch.cuda.current_stream(self._device_index).cuda_stream)
        grid, block = (blocks, 1, 1), (BLOCK_THREADS, 1, 1)
        launch = self._driver.cuLaunchKernel
        self._call("launched", launch, self._functions[name], *grid, *block, 0, stream, packed, 0)

    def _call(self, action: str, function: Callable[..., tuple], *arguments: object) -> Any:
        """Call the driver in this GPU's context."""
        # The calling thread may be on another GPU or, like a new thread of autograd's, on none.
        self._check("given its context", self._driver.cuCtxPushCurrent(self._context))
        try:
            return self._check(action, function(*arguments))
        finally:
            self._driver.cuCtxPopCurrent()

    def _check(self, action: str, result: tuple) -> Any:
        """What a driver call gave back beside its status."""
        status = result[0]
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise KernelError(
                f"the L1 kernel cannot be {action} on cuda:{self._device_index} ({status.name}); "
                "run `hetero doctor` to check the GPU, and that its driver is as new as NVRTC"
            )
        return result[-1]
