"""Parses a table with pyarrow, for as long as each of its lines is plainly one row of data.

Blank rows, repeated headers, line breaks in cells and rows of another width all raise questions
that `data_rows.py` settles. So at the first of those, the rest of the file is left to it.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from hetero.data.reading.delimited.layout import Layout
from hetero.data.reading.delimited.rows import TableText
from hetero.data.reading.files import DataFile
from hetero.data.reading.options import NO_DELIMITER

BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"

_BLOCK_BYTES = 2 << 20
_MOST_BLOCK_BYTES = 1 << 30
_MOST_THREADS = 4
_IN_NO_TEXT = "\x1f"  # stands in where there is no delimiter


def plain_blocks(
    file: DataFile, table: TableText, layout: Layout, positions: Sequence[int]
) -> Iterator[Any]:
    """Record batches of the texts at these positions. If they are all, `file.is_plain_table`."""
    parser = _Parser(table, layout, positions)
    with file.open() as stream:
        encoding = json.detect_encoding(stream.peek(4)[:4])
        if not (encoding.startswith("utf-8") and parser.delimiter.isascii()):
            return
        stream.read(len(BYTE_ORDER_MARK.encode()) if encoding == "utf-8-sig" else 0)
        for _ in range(layout.after.stop if layout.after else table.first_line):
            if _has_bare_return(stream.readline(_MOST_BLOCK_BYTES)):
                return
        # In a table of one column, empty lines at the end are data if the user says so.
        blocks = _blocks(stream, layout.width > 1 or not table.options.keep_blank_rows)
        for batch in _in_threads(partial(parser.parse, is_plain=file.is_plain_table), blocks):
            if batch is None:
                file.is_plain_table = False
                return
            yield batch
    file.is_plain_table = True


def _in_threads(function: Callable[[bytes], Any], blocks: Iterator[bytes]) -> Iterator[Any]:
    """The results in order. pyarrow computes without the GIL."""
    threads = min(pa.cpu_count(), _MOST_THREADS)
    with ThreadPoolExecutor(threads, "hetero-parse") as pool:
        running: deque[Future[Any]] = deque()
        for block in blocks:
            running.append(pool.submit(function, block))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _blocks(stream: IO[bytes], trims_end: bool) -> Iterator[bytes]:
    """Of whole lines."""
    while block := stream.read(_BLOCK_BYTES):
        block += stream.readline(_MOST_BLOCK_BYTES)
        if not stream.peek(1):  # type: ignore[attr-defined]
            is_open = not block.endswith(b"\n")
            block = block.rstrip(b"\r\n") + b"\n" if trims_end or is_open else block
        yield block


def _has_bare_return(text: bytes) -> bool:
    return b"\r" in text and text.count(b"\r") != text.count(b"\r\n")


class _Parser:
    def __init__(self, table: TableText, layout: Layout, positions: Sequence[int]) -> None:
        dialect = self._dialect = layout.dialect
        self.delimiter = _IN_NO_TEXT if dialect.delimiter == NO_DELIMITER else dialect.delimiter
        self._names = [str(position) for position in range(layout.width)]
        self._wanted = [str(position) for position in sorted({0, *positions})]
        header = layout.header_row
        self._first_name = header and header.cells[0].lstrip(BYTE_ORDER_MARK).strip()
        self._trusts_quotes = table.options.quotes or table.quotes_are_customary(dialect.delimiter)
        between = f"\\x{{{ord(self.delimiter):x}}}"
        cell = rf'"(?:[^"\r\n]|"")*"|[^"{between}\r\n][^{between}\r\n]*|'
        self._well_quoted = rf"\A(?:(?:{cell})(?:{between}|\r?\n))*\z"
        self._blank_line = rf'(?m)^(?:[^\S\n]|[\pZ\x0b\x1c-\x1f\x85"{between}])*\n'
        self._padding = re.compile(b"(?:^|\\n|%b) " % re.escape(self.delimiter.encode()))

    def parse(self, block: bytes, is_plain: bool) -> Any:
        """None unless the block is plain. `is_plain` says that an earlier reading found it so."""
        if _has_bare_return(block) or block.startswith(BYTE_ORDER_MARK.encode()):
            return None
        try:
            text = pa.array([block], pa.binary()).cast(pa.string())
            has_quotes = self._dialect.quotes and b'"' in block
            needs_check = has_quotes and not is_plain
            if needs_check and not (self._trusts_quotes and _matches(text, self._well_quoted)):
                return None
            (batch,) = self._read(block).combine_chunks().to_batches()
        except (pa.ArrowException, ValueError):
            return None
        if self._dialect.skips_spaces and b" " in block and self._padding.search(block):
            if has_quotes or self.delimiter == " ":
                return None
            batch = pa.record_batch(
                [pc.utf8_ltrim(cells, " ") for cells in batch.columns], self._wanted
            )
        if is_plain:
            return batch
        firsts = pc.utf8_trim_whitespace(pc.utf8_ltrim(batch["0"], BYTE_ORDER_MARK))
        if self._first_name is not None and pc.equal(firsts, self._first_name).true_count:
            return None  # perhaps the header again
        if pc.equal(firsts, "").true_count and _matches(text, self._blank_line):
            return None
        return batch if len(batch) == block.count(b"\n") else None

    def _read(self, block: bytes) -> Any:
        return csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=self._names),
            csv.ParseOptions(delimiter=self.delimiter, quote_char=self._dialect.quotes and '"'),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(self._wanted, pa.string()),
                include_columns=self._wanted,
            ),
        )


def _matches(text: Any, pattern: str) -> bool:
    return pc.match_substring_regex(text, pattern)[0].as_py()
