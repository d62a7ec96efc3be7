"""A worker's memory allocator. Page faults on fresh memory dominate the cost of large tensors."""

import ctypes
import os
import platform

# By glibc's variable, its number for `mallopt` and its value. With the defaults, each
# micro-batch's activations are handed back to the kernel, only to be faulted in again.
_MALLOC = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 64 << 20),
    "MALLOC_TOP_PAD_": (-2, 64 << 20),
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),
}
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"

ALLOCATOR_ENVIRONMENT = {_HUGE_PAGES: "1"} | {
    name: str(size) for name, (_, size) in _MALLOC.items()
}
"""The same settings, for a process that has yet to start."""


def tune_allocator() -> None:
    """Call it before torch's import. Whatever is set in the environment stands."""
    os.environ.setdefault(_HUGE_PAGES, "1")
    if platform.libc_ver()[0] == "glibc" and "glibc.malloc" not in os.getenv("GLIBC_TUNABLES", ""):
        for name, setting in _MALLOC.items():
            if name not in os.environ:
                ctypes.CDLL(None).mallopt(*setting)
