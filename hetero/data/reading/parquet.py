"""Parquet files, read a part of a row group at a time."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from hetero.data.reading.arrow_columns import is_list
from hetero.data.reading.files import DataFile
from hetero.data.reading.pieces import Limits, Piece, Reading, numbered
from hetero.data.reading.records import Keys, lacking, required_keys, select_in_file
from hetero.errors import UnreadableError, summarize

_MAGIC = b"PAR1"
_BUFFER_BYTES = 1 << 20
_READ = Limits(1 << 16, 256 << 20)  # at a time, at most
_BYTES_A_VALUE = 8


def parquet_keys(file: DataFile) -> Keys:
    with _opened(file) as source:
        return _keys_of(pq.ParquetFile(source).schema_arrow)


def row_group_sizes(file: DataFile) -> list[int]:
    """In rows."""
    with _opened(file) as source:
        return _sizes_in(pq.ParquetFile(source).metadata)


def _sizes_in(metadata: Any) -> list[int]:
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


def parquet_pieces(
    file: DataFile, reading: Reading, all_keys: Callable[[], Keys]
) -> Iterator[Piece]:
    """Texts are read as dictionaries, so that their size is known before they take up memory."""
    limits, done = Limits(*map(min, reading.limits, _READ)), 0
    with _opened(file) as source:
        # Spark's timestamps in nanoseconds would wrap around after the year 2262.
        opening = partial(pq.ParquetFile, source, coerce_int96_timestamp_unit="us")
        plain = opening()
        schema, metadata = plain.schema_arrow, plain.metadata
        selection = select_in_file(file, _keys_of(schema), all_keys, reading)
        if absent := [key for key in required_keys(selection) if key not in schema.names]:
            raise lacking(absent[0], str(file.path))
        columns = [key for key in selection.wanted if key in schema.names]
        chunks = _chunks_of(metadata, columns)
        views = tuple(f"{field.name}." for field in schema if "list_view" in str(field.type))
        texts = {chunk.path_in_schema for chunk in chunks if _may_expand(chunk)}
        reader = opening(
            metadata=metadata,
            read_dictionary=[path for path in texts if not path.startswith(views)],
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
        )
        size = _rows_at_a_time(chunks, metadata.num_rows, limits)
        if file.row_groups is not None:
            done = sum(_sizes_in(metadata)[: file.row_groups.start])
        for batch in reader.iter_batches(size, file.row_groups, columns, use_threads=False):
            for part in _cut(batch, limits):
                cells = {key: _decoded(part[key], schema.field(key).type) for key in columns}
                place = numbered(file.path, "row", range(done + 1, done + 1 + len(part)))
                yield selection.piece(cells, len(part), place)
                done += len(part)


@contextlib.contextmanager
def _opened(file: DataFile) -> Iterator[Any]:
    """pandas names a file `.parquet.gz` whose pages are compressed, and gzip one that all is."""
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(file.open_raw())
        if file.path.suffix.lower() == ".gz" and source.read(len(_MAGIC)) != _MAGIC:
            source = stack.enter_context(tempfile.TemporaryFile())
            with file.open() as inflated:
                shutil.copyfileobj(inflated, source)
        try:
            yield source
        except (OSError, pa.ArrowException) as error:
            file.check_unchanged()  # which tells of a store that has gone away, too
            raise UnreadableError(
                f"{file.path}: not a whole Parquet file ({summarize(error):.200}); write it again"
            ) from None


def _keys_of(schema: Any) -> Keys:
    return {field.name: types.is_nested(field.type) for field in schema}


def _chunks_of(metadata: Any, columns: list[str]) -> list[Any]:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(at) for group in groups for at in range(group.num_columns))
    prefixes = tuple(f"{name}." for name in columns)
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]


def _may_expand(chunk: Any) -> bool:
    is_encoded = chunk.has_dictionary_page and "DELTA" not in str(chunk.encodings)
    return is_encoded and chunk.physical_type == "BYTE_ARRAY"


def _rows_at_a_time(chunks: list[Any], rows: int, limits: Limits) -> int:
    size = sum(
        max(chunk.total_uncompressed_size, chunk.num_values * _BYTES_A_VALUE) for chunk in chunks
    )
    fitting = max(1, min(_READ.rows, limits.bytes * rows // max(size, 1)))
    return fitting - fitting % limits.rows if fitting > limits.rows else fitting


def _cut(batch: Any, limits: Limits) -> Iterator[Any]:
    ends = sum(map(_decoded_bytes, batch.columns), np.zeros(len(batch), np.int64)).cumsum()
    start = 0
    while start < len(batch):
        fitting = ends.searchsorted((ends[start - 1] if start else 0) + limits.bytes, "right")
        stop = min(max(int(fitting), start + 1), start + limits.rows)
        yield batch[start:stop]
        start = stop


def _decoded_bytes(array: Any) -> Any:
    """What decoding its dictionaries adds to each row."""
    if types.is_dictionary(array.type):
        with contextlib.suppress(pa.ArrowNotImplementedError):  # as for a dictionary of numbers
            return pc.binary_length(array.dictionary).take(array.indices).fill_null(0).to_numpy()
    elif types.is_struct(array.type):
        return sum(map(_decoded_bytes, array.flatten()))
    elif is_list(array.type) and np.ndim(items := _decoded_bytes(array.flatten())):
        offsets = np.append(0, pc.list_value_length(array).fill_null(0).to_numpy().cumsum())
        return np.diff(np.append(0, items.cumsum(dtype=np.int64))[offsets])
    return 0


def _decoded(array: Any, kind: Any) -> Any:
    if types.is_dictionary(array.type):
        return array.dictionary_decode()
    if array.type != kind:  # a cast would decode the items of all rows, not only the slice's
        return pa.concat_arrays([array]).cast(kind)
    return array
