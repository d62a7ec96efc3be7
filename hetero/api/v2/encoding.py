"""From a pipeline's outputs to the body of an inference response."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import msgspec
import numpy as np
import torch

from hetero.adapters import ragged
from hetero.api.codecs.compression import choose_encoding, compress
from hetero.api.codecs.json_tensors import encode_json
from hetero.api.replies import JSON, OCTET_STREAM, Reply
from hetero.api.request import Request
from hetero.api.v2.binary import HEADER_LENGTH, tensor_to_bytes, texts_to_bytes
from hetero.api.v2.datatypes import BINARY_ONLY, BYTES, datatype_of
from hetero.api.v2.messages import RequestHeader
from hetero.api.v2.metadata import VERSION
from hetero.errors import InputError, did_you_mean

Leaf = torch.Tensor | np.ndarray  # the latter of texts or files, as objects


def outputs_to_compute(header: RequestHeader, declared: Sequence[str]) -> list[str] | None:
    """`name.0` is a part of the output `name`. The service refuses a name that is unknown."""
    if not header.outputs:
        return None
    return [_whole_of(output.name, declared) for output in header.outputs]


def encode_infer(
    header: RequestHeader, request: Request, outputs: Mapping[str, Any], size: int
) -> Reply:
    """The answer to the request whose JSON was `header`, compressed if the client accepts that."""
    json, binary_parts = encode_response(request.path_params["name"], header, outputs)
    parts: Sequence[bytes | memoryview] = [json, *binary_parts]
    headers = {HEADER_LENGTH: str(len(json))} if binary_parts else {}
    if encoding := choose_encoding(request.header(b"accept-encoding")):
        headers["Content-Encoding"] = encoding
        parts = compress(parts, encoding)
    return Reply(parts, OCTET_STREAM if binary_parts else JSON, headers=headers)


def encode_response(
    model: str, header: RequestHeader, outputs: Mapping[str, Any]
) -> tuple[bytes, list[memoryview]]:
    """The JSON, and the binary data that follows it, as views of the tensors."""
    entries, binary_parts = [], []
    for name, (value, binary) in _select(header, outputs).items():
        entry: dict[str, Any] = {"name": name, "datatype": _datatype(name, value, binary)}
        entry["shape"] = list(value.shape)
        flat = value.reshape(-1) if isinstance(value, torch.Tensor) else value.ravel().tolist()
        if binary:
            data = tensor_to_bytes(flat) if isinstance(flat, torch.Tensor) else texts_to_bytes(flat)
            entry["parameters"] = {"binary_data_size": len(data)}
            binary_parts.append(data)
        else:
            entry["data"] = msgspec.Raw(encode_json(flat))
        entries.append(entry)
    answer = {"model_name": model, "model_version": VERSION, "outputs": entries}
    if header.id is not None:
        answer["id"] = header.id
    return msgspec.json.encode(answer), binary_parts


def _is_within(name: str, whole: str) -> bool:
    return name == whole or name.startswith(f"{whole}.")


def _whole_of(name: str, declared: Sequence[str]) -> str:
    return max((whole for whole in declared if _is_within(name, whole)), key=len, default=name)


def _select(header: RequestHeader, outputs: Mapping[str, Any]) -> dict[str, tuple[Leaf, bool]]:
    """The tensors asked for, in the order asked, each with whether it is to be binary."""
    leaves = dict(leaf for name, value in outputs.items() for leaf in _leaves(name, value))
    by_default = header.parameters.binary_data_output
    if not header.outputs:
        return {name: (value, by_default) for name, value in leaves.items()}
    selected = {}
    for output in header.outputs:
        binary = output.parameters.binary_data
        names = [name for name in leaves if _is_within(name, output.name)]
        if not names:
            advice = did_you_mean(output.name, leaves) or f"; ask for one of {list(leaves)}"
            raise InputError(f"the result has no tensor '{output.name}'{advice}", output.name)
        for name in names:
            selected[name] = (leaves[name], by_default if binary is None else binary)
    return selected


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Leaf]]:
    """The protocol has no nesting, so a tuple or dict becomes `name.0` or `name.key`."""
    if ragged.is_jagged(value):
        values, offsets = ragged.parts_of(value)
        yield from _leaves(name, {"values": values, "offsets": offsets})
    elif isinstance(value, torch.Tensor):
        yield name, value.to_dense()
    elif isinstance(value, str | bytes):
        yield name, np.array([value], object)
    elif isinstance(value, bool | int | float):
        yield name, torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    elif isinstance(value, list) and _is_table_of_texts(value):
        yield name, np.array(value, object)
    elif isinstance(value, Mapping | list | tuple):
        for key, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}", entry)
    elif is_dataclass(value):
        yield from _leaves(
            name, {field.name: getattr(value, field.name) for field in fields(value)}
        )
    elif value is not None:
        raise _has_no_datatype(name, type(value).__name__)


def _is_table_of_texts(value: list[Any]) -> bool:
    """One for each row, or as many for each."""
    if {*map(type, value)} == {list} and len({*map(len, value)}) == 1:
        value = [entry for row in value for entry in row]
    return all(isinstance(entry, str | bytes) for entry in value)


def _datatype(name: str, value: Leaf, binary: bool) -> str:
    if not isinstance(value, torch.Tensor):
        return BYTES
    datatype = datatype_of(value.dtype)
    if datatype is None:
        raise _has_no_datatype(name, str(value.dtype))
    if datatype == BINARY_ONLY and not binary:
        raise InputError(
            f"output '{name}' is {BINARY_ONLY}, which has no JSON form; ask for it as binary data",
            name,
        )
    return datatype


def _has_no_datatype(name: str, kind: str) -> InputError:
    return InputError(
        f"output '{name}' is a {kind}, which the protocol has no datatype for; "
        "convert it in the pipeline, or ask for other outputs",
        name,
    )
