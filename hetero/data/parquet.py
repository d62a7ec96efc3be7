"""Parquet files, read a part of a row group at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hetero.data.pieces import Limits, Piece
from hetero.data.records import RecordReader
from hetero.errors import UnreadableError, import_extra, summarize
from hetero.spec import InputSpec

_BUFFER_BYTES = 1 << 20


def parquet_pieces(
    path: Path, inputs: Mapping[str, InputSpec], keep: Sequence[str], limits: Limits
) -> Iterator[Piece]:
    """Kept columns stay Arrow arrays, and so keep their types."""
    arrow = import_extra("pyarrow", "parquet", "Parquet")
    parquet = import_extra("pyarrow.parquet", "parquet", "Parquet")
    try:
        with parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            example: dict[str, Any] = {
                each.name: [] if arrow.types.is_nested(each.type) else None
                for each in file.schema_arrow
            }
            reader = RecordReader(path, "row", example, str(path), inputs, keep)
            used = list(dict.fromkeys(key for keys in reader.keys_of.values() for key in keys))
            columns = list(dict.fromkeys([*used, *reader.kept_keys.values()]))
            done, size = 0, _rows_at_a_time(file.metadata, limits)
            for batch in file.iter_batches(size, columns=columns, use_threads=False):
                records = batch.select(used).to_pylist()
                piece = reader.piece(records, range(done + 1, done + 1 + len(records)), {})
                yield replace(piece, kept={n: batch[key] for n, key in reader.kept_keys.items()})
                done += len(records)
    except (OSError, arrow.ArrowException) as error:
        raise UnreadableError(
            f"{path}: not a whole Parquet file ({summarize(error):.200}); write it again"
        ) from None


def _rows_at_a_time(metadata: Any, limits: Limits) -> int:
    size = sum(metadata.row_group(each).total_byte_size for each in range(metadata.num_row_groups))
    fitting = limits.bytes * metadata.num_rows // max(size, 1)
    return max(1, min(limits.rows, fitting, metadata.num_rows))
