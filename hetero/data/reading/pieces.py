"""What every format's reader gives: consecutive rows of one file, yet to be converted."""

import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hetero.data.batches import Batch
from hetero.data.reading.options import TableOptions
from hetero.data.stores import Location, Url
from hetero.errors import InputError, UserError
from hetero.spec import InputSpec

MOST_FILE_BYTES = 1 << 30
_FILES_AT_ONCE = 16


class Limits(NamedTuple):
    """A piece ends once it has reached either."""

    rows: int
    bytes: int


WHOLE = Limits(1 << 20, 256 << 20)
"""The largest piece, which still fits Arrow's arrays."""
Place = Callable[[int], str]
"""How an error names a row of a piece."""


def numbered(path: Location, unit: str, numbers: Sequence[int]) -> Place:
    return lambda row: f"{path}, {unit} {numbers[row]}"


class Reading(NamedTuple):
    """What to take from each file."""

    inputs: Mapping[str, InputSpec]
    keep: Sequence[str]
    options: TableOptions
    limits: Limits
    keeps_unicode: bool = False  # a kept text with half a character is a bad cell too
    converts: bool = True  # if not, a piece has only its count, its kept columns and its files

    @property
    def file_inputs(self) -> list[str]:
        return [name for name, declared in self.inputs.items() if declared.dtype == "bytes"]


def with_any_rows(inputs: Mapping[str, InputSpec]) -> dict[str, InputSpec]:
    """An input that takes exactly one row is still read many rows at a time."""
    return {
        name: declared.model_copy(update={"shape": declared.shape and [-1, *declared.shape[1:]]})
        for name, declared in inputs.items()
    }


@dataclass
class Piece:
    """Rows are counted from 0 here, and any range of them can be converted by itself."""

    count: int
    place: Place
    convert: Callable[[int, int], Batch]  # from one row up to another, but for `bytes` inputs
    kept: Mapping[str, Any] = field(default_factory=dict)  # a list or an Arrow array a column
    files: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # contents or paths, by input
    folder: Location = Path()  # to which those paths are relative
    faults: Mapping[int, UserError] = field(default_factory=dict)  # of rows that cannot be read

    def inputs(self, start: int, stop: int) -> Batch:
        """Raises for a row that is at fault, and names it."""
        for row in range(start, stop) if self.faults else ():
            if row in self.faults:
                raise self.faults[row].again()
        values = self.convert(start, stop)
        for name in self.files:
            values[name] = [self._file(name, row) for row in range(start, stop)]
        return values

    def in_parts(self) -> Iterator[tuple[int, Batch]]:
        """All its inputs, each part after its first row. Of the files, few are read at once."""
        step = _FILES_AT_ONCE if self.files else max(self.count, 1)
        for start in range(0, self.count, step):
            yield start, self.inputs(start, min(start + step, self.count))

    def file_stamps(self, row: int) -> list[tuple[int, int]]:
        """The size and the time of change of each file that the row names."""
        cells = (_content_or_path(cells[row]) for cells in self.files.values())
        return [stamp_of(self.folder / cell) for cell in cells if isinstance(cell, str)]

    def _file(self, name: str, row: int) -> bytes:
        cell = _content_or_path(self.files[name][row])
        if isinstance(cell, bytes):
            return cell
        if not (isinstance(cell, str) and cell):
            fault = f"has {cell!r:.60}; give it a file's path"
        else:
            try:
                return _contents(self.folder / cell)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                fault = f"names {cell!r:.200}, which cannot be read ({cause}); correct the path"
        raise InputError(f"{self.place(row)}: input '{name}' {fault}", f"inputs.{name}")


def _content_or_path(cell: Any) -> Any:
    """The hub's Parquet files have both in a struct."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, Mapping) else cell


def _contents(path: Location) -> bytes:
    if isinstance(path, Url):
        size, time = path.stamp()
        if not time or size > MOST_FILE_BYTES:
            raise ValueError(f"it is not there, or over the limit of {MOST_FILE_BYTES:,} bytes")
        with path.explaining("read"), path.open() as file:
            return file.read()
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if status.st_size > MOST_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MOST_FILE_BYTES:,} bytes")
    return path.read_bytes()


def stamp_of(path: Location) -> tuple[int, int]:
    if isinstance(path, Url):
        return path.stamp()
    try:
        status = path.stat()
    except (OSError, ValueError):  # reading it will say why
        return 0, 0
    return status.st_size, status.st_mtime_ns
