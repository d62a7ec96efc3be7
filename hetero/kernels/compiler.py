"""Compiling l1.cu with NVRTC, which needs neither nvcc, a driver nor a GPU."""

import functools
from importlib.resources import files

from hetero.errors import KernelError, summarize

BLOCK_THREADS = 256
PACKS_PER_THREAD = 4
TILE_BYTES = BLOCK_THREADS * PACKS_PER_THREAD * 16
MACROS = {"BLOCK_THREADS": BLOCK_THREADS, "PACKS_PER_THREAD": PACKS_PER_THREAD}

SOURCE = files("hetero.kernels") / "l1.cu"
INSTALL_ADVICE = (
    "install hetero's [cuda] extra: pip install cuda-core cuda-bindings nvidia-cuda-nvrtc"
)


@functools.cache
def compile_kernel(architecture: str) -> bytes:
    """Machine code for an architecture such as "sm_90"."""
    try:
        try:
            from cuda.core import Program, ProgramOptions
        except ImportError:  # before cuda-core 0.5
            from cuda.core.experimental import Program, ProgramOptions

        options = ProgramOptions(
            arch=architecture,
            std="c++17",
            define_macro=[(name, str(value)) for name, value in MACROS.items()],
        )
        return bytes(Program(SOURCE.read_text(), "c++", options=options).compile("cubin").code)
    except Exception as error:  # cuda-core's errors have no common base
        raise KernelError(
            f"the L1 kernel cannot be compiled for {architecture} ({summarize(error)}); "
            f"it needs a GPU of sm_75 or later and NVRTC, so {INSTALL_ADVICE}"
        ) from error
