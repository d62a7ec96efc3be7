"""Compiling l1.cu with NVRTC, which needs neither nvcc, a driver nor a GPU."""

import functools
from importlib.resources import files

from hetero.errors import KernelError, summarize

BLOCK_THREADS = 256
PACKS_PER_THREAD = 4
TILE_BYTES = BLOCK_THREADS * PACKS_PER_THREAD * 16
MACROS = {"BLOCK_THREADS": BLOCK_THREADS, "PACKS_PER_THREAD": PACKS_PER_THREAD}

SOURCE = files("hetero.kernels") / "l1.cu"
INSTALL_ADVICE = "use a CUDA build of torch, with hetero's [cuda] extra: pip install cuda-bindings"


@functools.cache
def compile_kernel(architecture: str) -> bytes:
    """Machine code for an architecture such as "sm_90"."""
    options = [f"--gpu-architecture={architecture}", "--std=c++17"]
    options += [f"--define-macro={name}={value}" for name, value in MACROS.items()]
    try:
        return _compile(SOURCE.read_bytes(), [option.encode() for option in options])
    except (ImportError, OSError, RuntimeError) as error:
        raise KernelError(
            f"the L1 kernel cannot be compiled for {architecture} ({summarize(error)}); "
            f"it needs a GPU of sm_75 or later and NVRTC, so {INSTALL_ADVICE}"
        ) from error


def _compile(source: bytes, options: list[bytes]) -> bytes:
    from cuda.bindings import nvrtc

    status, program = nvrtc.nvrtcCreateProgram(source, b"l1.cu", 0, [], [])
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(status.name)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(log.rstrip(b"\0").decode() or status.name)
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
