"""The adapter rule, and what is built on it for use inside one process. Needs torch alone."""

from hetero.adapters.nested import map_tensors, tensors_in
from hetero.adapters.rule import adapt
from hetero.adapters.types import convert, dtype_of, type_name
from hetero.adapters.via_cpu import apply_, const, exec_via_cpu
from hetero.adapters.wrappers import CudaAdapter, DontCast

__all__ = [
    "CudaAdapter",
    "DontCast",
    "adapt",
    "apply_",
    "const",
    "convert",
    "dtype_of",
    "exec_via_cpu",
    "map_tensors",
    "tensors_in",
    "type_name",
]
