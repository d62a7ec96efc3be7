"""From whatever a task raised to the error that its caller gets."""

import re

import torch

from hetero.errors import GpuMemoryError, HeteroError, ModuleError, summarize

# Memory that CUDA or its libraries allocate themselves is refused in their own words.
_OUT_OF_MEMORY = re.compile(r"CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|_ALLOC_FAILED")
_SIZES = re.compile(
    r"Tried to allocate (\S+ \w+)\..*? total capacity of (\S+ \w+) of which (\S+ \w+) is free"
)


def error_for_caller(error: Exception, address: str) -> HeteroError:
    field = error.field if isinstance(error, HeteroError) else None
    if (shortage := _gpu_shortage_behind(error)) is not None:
        return GpuMemoryError(
            f"worker '{address}' ran out of GPU memory{_place(field)} ({_sizes_in(shortage)}); "
            "send fewer rows at a time, or move modules to another device",
            field,
        )
    if isinstance(error, HeteroError):
        return error.again()  # without the traceback, whose frames hold the task's tensors
    return ModuleError(f"worker '{address}' raised {summarize(error)}")


def _gpu_shortage_behind(error: BaseException | None) -> BaseException | None:
    while isinstance(error, HeteroError) and error.__cause__ is not None:
        error = error.__cause__
    is_shortage = isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    )
    return error if is_shortage else None


def _place(field: str | None) -> str:
    if field is None:
        return ""
    if field == "optimizer":
        return " in the optimizer"
    return f" in module '{field.removeprefix('modules.')}'"


def _sizes_in(shortage: BaseException) -> str:
    sizes = _SIZES.search(str(shortage))
    if sizes is None:
        return summarize(shortage)
    return f"it asked for {sizes[1]} more, with {sizes[3]} of {sizes[2]} free"
