"""A data file's bytes and lines, as they are read. A name that ends in .gz is inflated."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

from hetero.data.stores import Location, Url
from hetero.errors import InputError, TooLargeError, UnreadableError
from hetero.spec.text import not_text, read_bytes, unreadable

# Past this size, a gzip stream may be at most so many times as large as what it came from.
FREELY_INFLATED_BYTES = 64 << 20
MOST_INFLATION = 300
_BUFFER_BYTES = 1 << 16
_STORE_BUFFER_BYTES = 2 << 20  # each read is a request


class Partition(NamedTuple):
    """A folder's `key=value`: as it is written, and with the type that all those values share."""

    text: str | None
    value: int | str | None


def format_of(path: Location) -> str:
    """Its suffix, or the one before `.gz`."""
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def changed_in_use(place: Location | str) -> InputError:
    return InputError(f"{place}: the data changed while it was in use; put it back, and run again")


class DataFile:
    """It can be read several times. A pipe cannot, so its contents are kept."""

    def __init__(self, path: Location, partitions: Mapping[str, Partition] = {}) -> None:
        """`partitions` are the columns that its folders' names stand for."""
        self.path = path
        self.partitions = partitions
        self.row_groups: range | None = None  # of a Parquet file, if only these are to be read
        self.is_plain_table = False  # once a whole reading has found it so
        self._contents = None if isinstance(path, Url) or path.is_file() else read_bytes(path)
        self._first_stamp = self._stamp()

    def stamp_anew(self) -> None:
        """On another node, whose mount may number the same file differently."""
        if not isinstance(self.path, Url):
            self._first_stamp = self._stamp()

    def check_unchanged(self) -> None:
        """Call it after reading: what was read is then what the file held at first."""
        if self._stamp() != self._first_stamp:
            raise changed_in_use(self.path)

    @contextlib.contextmanager
    def open_raw(self) -> Iterator[Any]:
        """As it is stored, for reading at any place."""
        if isinstance(self.path, Url):
            with self.path.explaining("read"), self.path.open() as file:
                yield file
            return
        try:
            with (
                self.path.open("rb", 0)
                if self._contents is None
                else io.BytesIO(self._contents) as file
            ):
                yield file
        except OSError as error:
            raise unreadable(self.path, error) from None

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        size = _STORE_BUFFER_BYTES if isinstance(self.path, Url) else _BUFFER_BYTES
        with self.open_raw() as raw:
            stream = io.BufferedReader(raw, size)
            if self.path.suffix.lower() == ".gz":
                stream = io.BufferedReader(_Inflated(stream, self.path), _BUFFER_BYTES)
            try:
                yield stream
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UnreadableError(
                    f"{self.path}: not a whole gzip file ({error}); compress or download it again"
                ) from None

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def digest(self) -> bytes:
        if isinstance(self.path, Url):
            return hashlib.sha256(repr(self._first_stamp).encode()).digest()
        with self.open_raw() as file:
            return hashlib.file_digest(file, "sha256").digest()

    def _stamp(self) -> object:
        if isinstance(self.path, Url):
            return self.path.version()
        with contextlib.suppress(OSError):
            if self._contents is None:
                status = self.path.stat()
                return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None

    def lines(self) -> Iterator[str]:
        """With their ends as they are."""
        with self.open() as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), newline="")
            number = 0
            try:
                for number, line in enumerate(text, 1):  # noqa: B007
                    yield line
            except UnicodeDecodeError as error:
                raise not_text(str(self.path), error, lines_before=number) from None


class _Inflated(io.RawIOBase):
    def __init__(self, compressed: IO[bytes], path: Location) -> None:
        self._compressed = compressed
        self._inflating = gzip.GzipFile(fileobj=compressed)
        self._path = path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._inflating.readinto(memoryview(buffer)[:_BUFFER_BYTES])
        most = max(FREELY_INFLATED_BYTES, MOST_INFLATION * self._compressed.tell())
        if self._inflating.tell() > most:
            raise TooLargeError(
                f"{self._path}: it expands to over {MOST_INFLATION} times its size, which is the "
                f"limit beyond {FREELY_INFLATED_BYTES >> 20} MiB; if you trust it, unpack it first"
            )
        return count
