"""torch's settings for precision and determinism, and autocast, as the caller has them.

They travel with each run and each call of a split model, so a worker computes as the caller would
at that moment, even within `torch.backends.cudnn.flags(...)`.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from msgspec import msgpack
from torch.backends import cuda, cudnn, mkldnn

from hetero import compat
from hetero.adapters.types import dtype_name
from hetero.errors import SpecError


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _attribute(owner: object, name: str) -> _Setting:
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def _precision(backend: str, operation: str) -> _Setting:
    """`torch.backends.<backend>.<operation>.fp32_precision`."""
    read, write = compat.get_fp32_precision, compat.set_fp32_precision
    return _Setting(partial(read, backend, operation), partial(write, backend, operation))


def _older(setting: _Setting) -> _Setting:
    """torch refuses to read an older TF32 flag that the newer `fp32_precision` contradicts."""

    def read() -> Any:
        try:
            return setting.read()
        except RuntimeError:
            return None

    return _Setting(read, setting.write)


# In the order of writing: a general setting overwrites the particular ones after it.
_SETTINGS = (
    _older(_Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)),
    _older(_attribute(cudnn, "allow_tf32")),
    _precision("generic", "all"),
    *(
        _precision(backend, operation)
        for backend in ("cuda", "mkldnn")
        for operation in ("all", "matmul", "conv", "rnn")
    ),
    _attribute(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _attribute(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    _attribute(cuda.matmul, "allow_fp16_accumulation"),
    _attribute(cudnn, "enabled"),
    _attribute(cudnn, "benchmark"),
    _attribute(cudnn, "deterministic"),
    _attribute(mkldnn, "enabled"),
    _Setting(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    _Setting(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    _Setting(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    _Setting(cuda.math_sdp_enabled, cuda.enable_math_sdp),
    _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
)
_encode = msgpack.Encoder().encode


def current_settings() -> bytes:
    return _encode([*_read(), _autocast()])


@lru_cache(64)
def autocast_in(settings: bytes, device: str) -> torch.dtype | None:
    """A caller with no GPU can only autocast "cpu", so either kind counts for any worker."""
    types = settings and msgpack.decode(settings)[-1]
    return getattr(torch, types.get(device) or next(iter(types.values()))) if types else None


def check_autocast(module: str, dtype: str | None, device: torch.device) -> None:
    """Any processor computes both types, if slowly. torch would have an older GPU emulate one."""
    is_asked = dtype == "bfloat16" and device.type == "cuda"
    if is_asked and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise SpecError(
            f"module '{module}' has autocast: bfloat16, a type that its GPU lacks; "
            "use autocast: float16, or a GPU of compute capability 8.0 or more",
            f"modules.{module}.autocast",
        )


def rounds_float32(convolves: bool) -> bool:
    """Whether a GPU would multiply float32 with the precision of float16, as things are set."""
    operations = ("matmul", "conv", "rnn") if convolves else ("matmul",)
    return any(_precision("cuda", operation).read() == "tf32" for operation in operations)


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    before = _read()
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        _write(before)


class TorchSettings:
    """A worker's side. What its modules set themselves stays until the caller's settings change."""

    def __init__(self) -> None:
        self._followed, self._values = current_settings(), _read()

    def follow(self, settings: bytes) -> None:
        if settings and settings != self._followed:
            if (values := msgpack.decode(settings)[:-1]) != self._values:
                _write(values)
            self._followed, self._values = settings, values


def _read() -> list[Any]:
    return [read() for read, _ in _SETTINGS]


def _write(values: list[Any]) -> None:
    for (read, write), value in zip(_SETTINGS, values, strict=True):
        if value is not None and value != read():
            write(value)


def _autocast() -> dict[str, str]:
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {kind: dtype_name(torch.get_autocast_dtype(kind)) for kind in kinds}
