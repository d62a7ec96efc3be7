"""The usual JSON request, `{"inputs": {"x": [[…]]}}`, with no tensor of its own.

Making a tensor, and taking one apart, costs more than parsing a row does. So such a request is
kept as its numbers' bytes, and its whole batch is converted at once, both ways.
"""

import struct
from collections.abc import Hashable
from itertools import starmap
from typing import Any

import orjson
import torch

from hetero.service.merging import Merger, Values, as_tensors
from hetero.service.settings import SMALL_BYTES, Settings
from hetero.spec import InputSpec, PipelineSpec
from hetero.wire.values import Block

_CODES: dict[str, Any] = {"float32": "f", "float64": "d", "int32": "i", "int64": "q", "uint8": "B"}


class JsonRows(Merger):
    """For a pipeline whose inputs are all matrices of numbers, of a declared width."""

    takes_blocks = True

    def __init__(self, spec: PipelineSpec, settings: Settings) -> None:
        self._most_bytes = min(SMALL_BYTES, settings.max_result_bytes)
        self._packers, self._inputs = [], []
        for name, declared in spec.inputs.items():
            row = struct.Struct(f"={_width_of(declared)}{_CODES[declared.dtype]}")
            self._packers.append((name, row.pack))
            self._inputs.append((name, declared.dtype, _width_of(declared), row.size))

    @staticmethod
    def suits(spec: PipelineSpec) -> bool:
        return bool(spec.inputs) and all(
            declared.dtype in _CODES and 0 < _width_of(declared) < SMALL_BYTES
            for declared in spec.inputs.values()
        )

    def read(self, body: bytes) -> tuple[Hashable, list[bytes]] | None:
        """The inputs' numbers of rows, and their elements. None for any other body."""
        counts: tuple[int, ...] = ()
        elements = []
        try:
            document = orjson.loads(body)
            inputs = document["inputs"]
            for name, pack in self._packers:  # it checks widths, types and ranges
                if not (count := len(rows := inputs[name])):
                    return None
                counts += (count,)
                elements.append(pack(*rows[0]) if count == 1 else b"".join(starmap(pack, rows)))
        except (LookupError, OverflowError, TypeError, ValueError, struct.error):
            return None
        return (counts, elements) if len(document) == 1 and len(inputs) == len(counts) else None

    def merge(self, inputs: list[Any]) -> Values:
        merged = {}
        for (name, dtype, width, row_bytes), *parts in zip(self._inputs, *inputs, strict=True):
            data = b"".join(parts)
            merged[name] = Block(dtype, (len(data) // row_bytes, width), data)
        return merged

    def split(self, outputs: Values, sizes: list[int]) -> list[Any] | None:
        """Each request's whole answer as JSON; or else its tensors, if any needs more care."""
        return self._answers(outputs, sizes) or super().split(as_tensors(outputs), sizes)

    def _answers(self, outputs: Values, sizes: list[int]) -> list[bytes] | None:
        shares: list[Values] = [{} for _ in sizes]
        room = self._most_bytes
        for name, value in outputs.items():
            if type(value) is Block and value.dtype in _CODES and value.shape:
                value = memoryview(value.data).cast(_CODES[value.dtype], value.shape)
            elif type(value) is not torch.Tensor or value.is_sparse or value.is_complex():
                return None
            if not 0 < value.nbytes <= room or value.shape[:1] != (sum(sizes),):
                return None
            room -= value.nbytes
            rows, end = value.tolist(), 0
            for share, size in zip(shares, sizes, strict=True):
                share[name] = rows[end : (end := end + size)]
        answers = [orjson.dumps({"outputs": share}) for share in shares]
        return None if b"null" in b"".join(answers) else answers  # for a number that is not finite


def _width_of(declared: InputSpec) -> int:
    return declared.shape[1] if declared.shape and len(declared.shape) == 2 else -1
