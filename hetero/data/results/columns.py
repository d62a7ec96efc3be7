"""A pipeline's outputs as Arrow columns, with a cell for each row, and those cells in Python again.

A dense tensor's rows are lists of fixed size, so that its shape is in the column's type. Values for
which Arrow has no exact type are MessagePack, in a column of the type `PACKED`.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import types
from torch import Tensor

from hetero.adapters import ragged
from hetero.data.batches import is_list_of_rows
from hetero.data.jsonable import to_array
from hetero.data.reading.arrow_columns import Cells, fixed_size_lists, listed

PACKED = pa.large_binary()
_ARRAY = 1  # the code of its MessagePack extension


def column_of(output: Any) -> Any:
    """Raises `TypeError` for a value that cannot be stored."""
    if isinstance(output, Tensor) and not output.is_nested:
        return _of_array(to_array(output))
    if isinstance(output, Tensor):
        values, offsets = ragged.parts_of(output)
        if (items := _of_array(to_array(values))).type == PACKED:
            return packed(list(map(to_array, ragged.rows_of(output))))
        return pa.LargeListArray.from_arrays(offsets.numpy(), items)
    if is_list_of_rows(output):
        kinds = {*map(type, output)}
        return pa.array(output) if kinds in ({str}, {bytes}) else packed(output)
    # A tuple's parts go by position, as references name them. A list's items would need one type.
    parts = output if isinstance(output, dict) else dict(enumerate(output))
    return pa.StructArray.from_arrays(list(map(column_of, parts.values())), list(map(str, parts)))


def packed(cells: Sequence[Any]) -> Any:
    return pa.array(list(map(_encoder.encode, cells)), PACKED)


def unpacked(data: bytes) -> Any:
    return _decoder.decode(data)


def joined(columns: Sequence[Any], order: np.ndarray) -> Cells:
    """The cells in this order: an array if they have one plain type, and else a list."""
    if len({each.type for each in columns}) == 1 and str(PACKED) not in str(columns[0].type):
        return pa.concat_arrays(columns).take(order)
    cells = [cell for column in columns for cell in cells_of(column)]
    return [cells[place] for place in order.tolist()]


def cells_of(column: Cells) -> list[Any]:
    """With NumPy's arrays and numbers where the output had tensors."""
    if isinstance(column, list):
        return column
    if (dense := array_of(column)) is not None:
        return list(dense)
    if types.is_struct(column.type):
        keys, parts = [each.name for each in column.type], map(cells_of, column.flatten())
        return [dict(zip(keys, row, strict=True)) for row in zip(*parts, strict=True)]
    if types.is_large_list(column.type):
        items: Any = array_of(column.flatten())
        return np.split(items, column.value_lengths().to_numpy().cumsum())[:-1]
    return list(map(unpacked, listed(column))) if column.type == PACKED else listed(column)


def array_of(column: Cells) -> np.ndarray | None:
    """If it holds a dense tensor."""
    if isinstance(column, list):
        return None
    shape = [len(column)]
    while types.is_fixed_size_list(column.type):
        shape.append(column.type.list_size)
        column = column.flatten()
    is_numeric = types.is_primitive(column.type)
    return column.to_numpy(zero_copy_only=False).reshape(shape) if is_numeric else None


def with_plain_lists(kind: Any) -> Any:
    """The type that a file gives such a column, whose rows may differ between batches."""
    if types.is_fixed_size_list(kind) or types.is_large_list(kind):
        return pa.list_(with_plain_lists(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(each.name, with_plain_lists(each.type)) for each in kind])
    return kind


def _of_array(array: np.ndarray) -> Any:
    if array.dtype.kind == "c" or 0 in array.shape[1:]:
        return packed(list(array))
    return fixed_size_lists(array)


def _encode_array(value: Any) -> msgspec.msgpack.Ext:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
        raise TypeError(f"it holds a {type(value).__name__}")
    parts = value.dtype.str, value.shape, value.tobytes()
    return msgspec.msgpack.Ext(_ARRAY, msgspec.msgpack.encode(parts))


def _decode_array(_: int, data: memoryview) -> Any:
    dtype, shape, content = msgspec.msgpack.decode(data)
    return np.frombuffer(content, dtype).reshape(shape)[()]


_encoder = msgspec.msgpack.Encoder(enc_hook=_encode_array)
_decoder = msgspec.msgpack.Decoder(ext_hook=_decode_array)
