"""From whatever a task raised to the error that its caller gets."""

import re
import traceback
from pathlib import Path

import torch

from hetero.errors import GpuMemoryError, HeteroError, ModuleError, summarize

# Memory that CUDA or its libraries allocate themselves is refused in their own words.
_OUT_OF_MEMORY = re.compile(r"CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|_ALLOC_FAILED")
_SIZES = re.compile(
    r"Tried to allocate (\S+ \w+)\..*? total capacity of (\S+ \w+) of which (\S+ \w+) is free"
)
_HETERO = f"{Path(__file__).parent.parent}/"
_TORCH = f"{Path(torch.__file__).parent}/"
_CALLING_A_MODULE = ("_wrapped_call_impl", "_call_impl", "inner")


def error_for_caller(error: Exception, address: str) -> HeteroError:
    field, cause = error.field if isinstance(error, HeteroError) else None, _first_cause(error)
    if isinstance(cause, GpuMemoryError):  # on a worker that holds a part of the module
        return cause.again()
    if _is_gpu_shortage(cause):
        return GpuMemoryError(
            f"worker '{address}' ran out of GPU memory{_place(field)} ({_sizes_in(cause)}); "
            "send fewer rows at a time, or move modules to another device",
            field,
        )
    if not isinstance(error, HeteroError):
        told: HeteroError = ModuleError(f"worker '{address}' raised {summarize(error)}")
    else:  # a new one, without the frames, which hold the task's tensors
        told = HeteroError.from_code(error.code, str(error), field)
    return told.with_notes(users_traceback(error, address))


def users_traceback(error: Exception, address: str) -> list[str]:
    """As Python would print it, less hetero's own frames. Empty if only those and torch's are."""
    cause = _first_cause(error)
    trace = traceback.TracebackException.from_exception(cause)
    trace.stack[:] = [
        frame
        for frame in trace.stack
        if not frame.filename.startswith(_HETERO)
        and not (frame.filename.startswith(_TORCH) and frame.name in _CALLING_A_MODULE)
    ]
    if all(frame.filename.startswith((_TORCH, "<")) for frame in trace.stack):
        return cause.notes if isinstance(cause, HeteroError) else []
    return [f"On worker '{address}':\n{''.join(trace.format()).rstrip()}"]


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, HeteroError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def _is_gpu_shortage(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(
        isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    )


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
