"""Fills in an input's type, and checks its `missing` value against that."""

from collections.abc import Sequence
from typing import Any

from hetero.errors import SpecError, did_you_mean
from hetero.spec.fields import FLOATING_DTYPES
from hetero.spec.parts import InputSpec, ModuleSpec

_TAKING_FLOATING_TARGETS = (
    *("BCELoss", "BCEWithLogitsLoss", "MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss"),
)
_NOT_FINITE = {"NaN", "Infinity", "-Infinity"}

TOOLS = "tools"
"""In a first message, or a column beside the conversation: what the assistant may call."""


def resolve_input(
    name: str, declared: InputSpec, modules: Sequence[ModuleSpec], pipeline_dtype: str
) -> InputSpec:
    dtype = declared.dtype or pipeline_dtype
    if declared.classes is not None and declared.dtype in ("", "string"):
        readers = {module.type for module in modules if name in module.references}
        dtype = pipeline_dtype if readers.intersection(_TAKING_FLOATING_TARGETS) else "int64"
    missing = declared.missing
    if missing is not None:
        missing = _fitting(missing, dtype, declared.classes, f"inputs.{name}.missing")
    return declared.model_copy(update={"dtype": dtype, "missing": missing})


def _fitting(missing: Any, dtype: str, classes: list[str] | None, field: str) -> Any:
    if classes is not None:
        if str(missing) in classes:
            return str(missing)
        if type(missing) is int:  # such as -100, which a loss ignores
            return missing
        fault = f"is not one of the classes{did_you_mean(str(missing), classes) or '; add it'}"
    elif dtype == "string":
        if not isinstance(missing, bool):
            return str(missing)
        fault = "is not text; put yes, no, on or off in quotes"
    elif dtype in FLOATING_DTYPES or dtype.startswith("complex"):
        if not isinstance(missing, str) or missing in _NOT_FINITE:
            return float(missing)
        fault = "is not a number; give one, or declare the input as a string"
    elif isinstance(missing, int) or (isinstance(missing, float) and missing.is_integer()):
        return int(missing)
    else:
        fault = f"does not fit {dtype}; give a whole number"
    raise SpecError.at(field, f"{missing!r:.60} {fault}")
