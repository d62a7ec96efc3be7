"""The usual JSON request, `{"inputs": {"x": [[…]]}}`, with no tensor of its own.

Making a tensor, and taking one apart, costs more than parsing a row does. So such a request is
kept as its numbers' bytes, and its whole batch is converted at once, both ways.
"""

import struct
from itertools import starmap
from typing import Any

import orjson
import torch

from hetero.service.merging import Merger, Values
from hetero.service.settings import Settings
from hetero.spec import PipelineSpec

_CODES = {"float32": "f", "float64": "d", "int32": "i", "int64": "q", "uint8": "B"}
_MOST_BYTES = 64 * 1024  # more would hold up the event loop


class JsonRows(Merger):
    """For a pipeline whose inputs are all matrices of numbers, of a declared width."""

    def __init__(self, spec: PipelineSpec, settings: Settings) -> None:
        self._most_bytes = min(_MOST_BYTES, settings.max_result_bytes)
        self._packers, self._types = {}, {}
        for name, declared in spec.inputs.items():
            assert declared.shape is not None
            width = declared.shape[1]
            self._packers[name] = struct.Struct(f"={width}{_CODES[declared.dtype]}").pack
            self._types[name] = getattr(torch, declared.dtype), width

    @staticmethod
    def suits(spec: PipelineSpec, settings: Settings) -> bool:
        return settings.max_depth >= 2 and all(
            each.dtype in _CODES
            and each.shape
            and len(each.shape) == 2
            and 0 < each.shape[1] < _MOST_BYTES
            for each in spec.inputs.values()
        )

    def read(self, body: bytes) -> list[bytes] | None:
        """Each input's elements. None for any other body, right or wrong."""
        elements = []
        try:
            document = orjson.loads(body)
            inputs = document["inputs"]
            for name, pack in self._packers.items():  # it checks widths, types and ranges
                elements.append(b"".join(starmap(pack, inputs[name])))
        except (LookupError, OverflowError, TypeError, ValueError, struct.error):
            return None
        is_all = len(document) == 1 and len(inputs) == len(elements)
        return elements if is_all and elements and all(elements) else None

    def merge(self, inputs: list[Any]) -> Values:
        merged, by_input = {}, zip(*inputs, strict=True)
        for (name, (dtype, width)), parts in zip(self._types.items(), by_input, strict=True):
            merged[name] = torch.frombuffer(bytearray().join(parts), dtype=dtype).view(-1, width)
        return merged

    def split(self, outputs: Values, sizes: list[int]) -> list[Any] | None:
        """Each request's whole answer as JSON; or else its tensors, if any needs more care."""
        shares: list[Values] = [{} for _ in sizes]
        room, total = self._most_bytes, (sum(sizes),)
        for name, value in outputs.items():
            if type(value) is not torch.Tensor or value.is_sparse or value.is_complex():
                return super().split(outputs, sizes)
            if not 0 < value.nbytes <= room or (len(sizes) > 1 and value.shape[:1] != total):
                return super().split(outputs, sizes)
            room -= value.nbytes
            rows = value.tolist()
            if len(sizes) == 1:
                shares[0][name] = rows
                continue
            end = 0
            for share, size in zip(shares, sizes, strict=True):
                share[name] = rows[end : (end := end + size)]
        answers = [orjson.dumps({"outputs": share}) for share in shares]
        # orjson writes null for a number that is not finite.
        return super().split(outputs, sizes) if b"null" in b"".join(answers) else answers
