"""The protocol's names for element types."""

import torch

BYTES = "BYTES"
BINARY_ONLY = "BF16"

DTYPE_BY_DATATYPE = {
    "BOOL": torch.bool,
    "UINT8": torch.uint8,
    "UINT16": torch.uint16,
    "UINT32": torch.uint32,
    "UINT64": torch.uint64,
    "INT8": torch.int8,
    "INT16": torch.int16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "FP16": torch.float16,
    "BF16": torch.bfloat16,
    "FP32": torch.float32,
    "FP64": torch.float64,
}
SPEC_NAME_BY_DATATYPE = {BYTES: "string"} | {
    datatype: str(dtype).removeprefix("torch.") for datatype, dtype in DTYPE_BY_DATATYPE.items()
}
_DATATYPE_BY_SPEC_NAME = {name: datatype for datatype, name in SPEC_NAME_BY_DATATYPE.items()}
_DATATYPE_BY_SPEC_NAME |= {"bytes": BYTES, "messages": BYTES}  # a conversation is a text of JSON


def datatype_of(dtype: object) -> str | None:
    """For a torch dtype or its name in a spec. None if the protocol has no such type."""
    return _DATATYPE_BY_SPEC_NAME.get(str(dtype).removeprefix("torch."))
