"""The adapter rule, and what is built on it for use inside one process. Needs torch alone."""

from hetero.adapters.nested import map_tensors
from hetero.adapters.rule import adapt
from hetero.adapters.types import convert, dtype_of, type_name

__all__ = ["adapt", "convert", "dtype_of", "map_tensors", "type_name"]
