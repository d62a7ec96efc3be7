"""Any nested value as a payload: a flat list of its tensors, and a skeleton that holds the rest.

Autograd and the links deal in the flat list alone. A tensor that appears twice is listed once.
"""

import copyreg
import io
import pickle
from collections.abc import Sequence
from itertools import chain
from typing import Any

import cloudpickle
import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hetero.adapters import ragged
from hetero.errors import ConversionError, summarize

# In a skeleton a bare integer is a tensor's place in the list; all else is [kind, *contents].
# A skeleton of None, the usual one, stands for a list of one tensor.
_LIST, _TUPLE, _DICT, _PLAIN, _OBJECT, _LIST_OF_TEXTS, _JAGGED = range(7)
_CLOUDPICKLE_TABLE = dict(cloudpickle.Pickler.dispatch_table.maps[0])
_PLAIN_TYPES = frozenset({type(None), bool, float, bytes})


class FlatValue(Struct):
    skeleton: Any
    tensors: Sequence[Tensor]
    arrival: Any = None  # a CUDA event, while the tensors are on their way to a GPU

    def unpack(self) -> Any:
        return list(self.tensors) if self.skeleton is None else unpack(self.skeleton, self.tensors)

    def count_bytes(self) -> int:
        """Of its tensors, texts and files."""
        size = 0 if self.skeleton is None else _bytes_of_texts(self.skeleton)
        for tensor in self.tensors:
            size += tensor.numel() * tensor.itemsize
        return size


def pack(value: Any) -> FlatValue:
    if type(value) is list and len(value) == 1 and type(value[0]) is Tensor:
        return FlatValue(None, value)
    found: dict[int, tuple[int, Tensor]] = {}
    skeleton = _skeleton(value, found)
    return FlatValue(skeleton, [tensor for _, tensor in found.values()])


def unpack(skeleton: Any, tensors: Sequence[Any]) -> Any:
    """The value that was packed, with `tensors` in the places of its own."""
    if skeleton is None:
        return list(tensors)
    if type(skeleton) is int:
        return tensors[skeleton]
    kind, *contents = skeleton
    if kind == _PLAIN:
        return contents[0]
    if kind == _LIST_OF_TEXTS:
        return contents
    if kind == _OBJECT:
        return _Unpickler(contents[0], tensors).load()
    items = [unpack(item, tensors) for item in contents]
    if kind == _JAGGED:
        return ragged.jagged(*items)
    if kind == _DICT:
        return dict(zip(items[::2], items[1::2], strict=True))
    return tuple(items) if kind == _TUPLE else items


def _skeleton(value: Any, found: dict[int, tuple[int, Tensor]]) -> Any:
    if isinstance(value, Tensor):
        if value.layout is torch.jagged:
            return [_JAGGED, *[_place_of(part, found) for part in ragged.parts_of(value)]]
        return _place_of(value, found)
    kind = type(value)
    if kind is list and _is_texts(value):  # a batch, which may be long
        return [_LIST_OF_TEXTS, *value]
    if kind is list or kind is tuple:
        return [_LIST if kind is list else _TUPLE, *[_skeleton(item, found) for item in value]]
    if kind is dict:
        return [_DICT, *[_skeleton(part, found) for item in value.items() for part in item]]
    if kind in _PLAIN_TYPES or kind is str or (kind is int and abs(value) < 2**63):
        return [_PLAIN, value]
    return [_OBJECT, _pickle(value, found)]


def _is_texts(rows: list[Any]) -> bool:
    """A text, a file or a list of texts for each row."""
    kinds = {*map(type, rows)}
    if kinds == {list}:
        return {*map(type, chain.from_iterable(rows))} <= {str}
    return kinds in ({str}, {bytes})


def _bytes_of_texts(skeleton: Any) -> int:
    if type(skeleton) is not list:
        return len(skeleton) if isinstance(skeleton, str | bytes) else 0
    kind, *contents = skeleton
    if kind != _LIST_OF_TEXTS:
        return sum(map(_bytes_of_texts, contents))
    return sum(map(len, chain.from_iterable(contents) if type(contents[0]) is list else contents))


def _place_of(tensor: Any, found: dict[int, tuple[int, Tensor]]) -> int:
    sent = tensor.clone() if hasattr(type(tensor), "is_stand_in") else tensor
    return found.setdefault(id(tensor), (len(found), sent))[0]


def _pickle(value: Any, found: dict[int, tuple[int, Tensor]]) -> bytes:
    """Only pickle keeps the class of a named tuple, a dataclass or a model's cache.

    Such objects come from the user's own Python. A request's tensors and strings never get here.
    """
    file = io.BytesIO()
    try:
        _Pickler(file, found).dump(value)
    except Exception as error:
        raise ConversionError(
            f"a {type(value).__name__} cannot cross between processes ({summarize(error)}); "
            "pass tensors and plain data"
        ) from error
    return file.getvalue()


class ValuePickler(cloudpickle.Pickler):
    """Keeps a PackedSequence's `batch_sizes` out of the tensors, which may all go to a GPU."""

    def __init__(self, file: io.BytesIO) -> None:
        # cloudpickle's own is a ChainMap, whose misses take longer than the pickling does.
        self.dispatch_table = copyreg.dispatch_table | _CLOUDPICKLE_TABLE
        super().__init__(file)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is type and (
            value.__module__ == "torch" or value.__module__.startswith("hetero.")
        ):
            return NotImplemented  # by name, without cloudpickle's search
        if isinstance(value, PackedSequence):
            data, batch_sizes, *indices = value
            return _packed_sequence, (type(value), data, batch_sizes.tolist(), *indices)
        return super().reducer_override(value)


def _packed_sequence(kind: Any, data: Tensor, sizes: list[int], *indices: Any) -> PackedSequence:
    return kind._make((data, torch.tensor(sizes, dtype=torch.int64, device="cpu"), *indices))


class _Pickler(ValuePickler):
    def __init__(self, file: io.BytesIO, found: dict[int, tuple[int, Tensor]]) -> None:
        super().__init__(file)
        self._found = found

    def reducer_override(self, value: Any) -> Any:
        """Unlike `persistent_id`, this is not called for every number and string."""
        if isinstance(value, Tensor):
            return _TensorAt, (_place_of(value, self._found),)
        return super().reducer_override(value)


class _TensorAt:
    """Only a name in the pickle, for the function that finds a tensor by its place."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        is_tensor = name == _TensorAt.__name__ and module == __name__
        return self._tensors.__getitem__ if is_tensor else super().find_class(module, name)


NOTHING = pack(None)
