"""What `--data` names: a file, a folder or a glob, as one sequence of rows."""

import contextlib
import copy
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from hetero.data.input_errors import NoRows
from hetero.data.reading.arrays import piece_of_array_file
from hetero.data.reading.delimited.reader import CsvFile, FirstColumns
from hetero.data.reading.files import DataFile, format_of
from hetero.data.reading.header import Header, fold
from hetero.data.reading.json_files import json_keys, json_lines_pieces, json_pieces
from hetero.data.reading.listing import listing, name_in_listing, partitions_of
from hetero.data.reading.options import TableOptions
from hetero.data.reading.parquet import parquet_keys, parquet_pieces
from hetero.data.reading.pieces import WHOLE, Limits, Piece, Reading
from hetero.data.reading.records import Keys, merged, select
from hetero.data.reading.shares import Share
from hetero.data.stores import Location, Url
from hetero.errors import SpecError, UnreadableError
from hetero.spec import InputSpec

logger = logging.getLogger(__name__)

PATH_COLUMN, FOLDER_COLUMN = "path", "folder"
_DELIMITED = (".csv", ".tsv", ".txt")
_JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (*_DELIMITED, ".json", *_JSON_LINES, ".parquet", ".npy", ".npz", ".safetensors")


class Dataset:
    """Either `tables`, which are read in name order, or other files, which are a row each."""

    def __init__(
        self, path: Location, reading: Reading, leave_out: Collection[Location] = ()
    ) -> None:
        self._reading = reading._replace(limits=Limits(*map(min, reading.limits, WHOLE)))
        self._whole: Dataset | None = None  # if this is a share of one
        self._folder, names = listing(path, leave_out)
        tables, self._files = _tables_and_row_files(names, reading.inputs)
        self.has_row_files = bool(self._files)
        if not (tables or self._files):
            raise UnreadableError(
                f"{path}: the format is told by the name's ending; use one of {', '.join(SUFFIXES)}"
                ", or other files if the inputs are bytes and their `folder`"
            )
        if ignored := sorted(set(names) - set(self._files or tables)):
            why = (
                "are tables, among other files" if self._files else "are not tables, or are hidden"
            )
            logger.warning(
                "%s: ignoring %d file(s) that %s, such as %r", path, len(ignored), why, ignored[0]
            )
        tables = [] if self._files else tables
        self.tables = [
            DataFile(self._folder / name, partitions)
            for name, partitions in zip(tables, partitions_of(tables), strict=True)
        ]

    def pieces(self, converts: bool = True) -> Iterator[Piece]:
        """Without `converts`, columns that only inputs would need are not read."""
        reading, first_columns = self._reading._replace(converts=converts), FirstColumns()
        whole = self._whole or self
        if self._whole is not None:
            first_columns |= whole._first_columns
        for table in self.tables:
            with whole._passing_over_empty_files():
                for piece in _pieces_of(table, reading, lambda: whole._all_keys, first_columns):
                    table.check_unchanged()
                    yield piece
            table.check_unchanged()
        for start in range(0, len(self._files), reading.limits.rows):
            yield self._piece_of_files(self._files[start : start + reading.limits.rows])

    @property
    def row_file_count(self) -> int:
        return len(self._files)

    def row_file(self, row: int) -> Location:
        return self._folder / self._files[row]

    def only(self, share: Share) -> "Dataset":
        """Its columns are chosen as they would be in the whole."""
        part = copy.copy(self)
        part._whole, part.tables = self, []
        part._files = self._files[share.row_files.start : share.row_files.stop]
        for number, row_groups in share.tables.items():
            part.tables.append(table := copy.copy(self.tables[number]))
            table.row_groups = row_groups
        return part

    @cached_property
    def _all_keys(self) -> Keys:
        return merged(map(self._keys_of, self.tables))

    @cached_property
    def _first_columns(self) -> FirstColumns:
        """As the first table with a header leaves them."""
        columns = FirstColumns()
        for table in self.tables:
            is_delimited = format_of(table.path) in _DELIMITED
            with self._passing_over_empty_files():
                if is_delimited and CsvFile(table, self._reading, columns).has_header:
                    break
        return columns

    def _passing_over_empty_files(self) -> contextlib.suppress:
        """Among several, as Spark and pandas write them for parts with no rows."""
        return contextlib.suppress(*[NoRows] * (len(self.tables) > 1))

    def _keys_of(self, file: DataFile) -> Keys:
        suffix, keys = format_of(file.path), {}
        if suffix == ".parquet":
            keys = parquet_keys(file)
        elif suffix in (".json", *_JSON_LINES):
            keys = json_keys(file, self._reading)
        return keys | {key: False for key in file.partitions if key not in keys}

    def _piece_of_files(self, names: list[str]) -> Piece:
        """A table of the files' paths, and of the names of the folders that hold them."""
        folder, reading = self._folder, self._reading
        paths = [os.fsencode(name).decode(errors="backslashreplace") for name in names]
        own_name = folder.name if isinstance(folder, Url) else Path(os.path.abspath(folder)).name
        folders = [os.path.basename(os.path.dirname(path)) or own_name for path in paths]
        columns = {PATH_COLUMN: pa.array(paths), FOLDER_COLUMN: pa.array(folders)}
        (file_input,) = reading.file_inputs
        others = {name: declared for name, declared in reading.inputs.items() if name != file_input}
        reading = reading._replace(inputs=others, keep=[PATH_COLUMN, *reading.keep])
        selection = select(dict.fromkeys(columns, False), reading, folder, folder, {})
        piece = selection.piece(columns, len(names), lambda row: str(folder / paths[row]))
        piece.files = {file_input: names}
        return piece


def _pieces_of(
    file: DataFile, reading: Reading, all_keys: Callable[[], Keys], first_columns: FirstColumns
) -> Iterator[Piece]:
    suffix = format_of(file.path)
    if suffix in _DELIMITED:
        return CsvFile(file, reading, first_columns).pieces()
    if reading.options != TableOptions():
        raise SpecError(
            f"{file.path}: flags such as --no-header and --delimiter are for "
            f"{', '.join(_DELIMITED)} files; leave them out"
        )
    if suffix in _JSON_LINES:
        return json_lines_pieces(file, reading, all_keys)
    if suffix == ".json":
        return json_pieces(file, reading, all_keys)
    if suffix == ".parquet":
        return parquet_pieces(file, reading, all_keys)
    return iter([piece_of_array_file(file, reading)])


def files_in(path: Location, inputs: Mapping[str, InputSpec]) -> list[Location]:
    """Those that a `Dataset` would read for these inputs."""
    folder, names = listing(path)
    tables, row_files = _tables_and_row_files(names, inputs)
    return [folder / name for name in row_files or tables]


def would_read(path: Location, inputs: Mapping[str, InputSpec], file: Location) -> bool:
    """Whether a `Dataset` would read this file, once it is there."""
    if (name := name_in_listing(path, file)) is None:
        return False
    tables, row_files = _tables_and_row_files([*listing(path)[1], name], inputs)
    return name in (row_files or tables)


def _tables_and_row_files(
    names: list[str], inputs: Mapping[str, InputSpec]
) -> tuple[list[str], list[str]]:
    """A table such as `_manifest.json` is a writer's own. A camera's `_DSC1.jpg` is not."""
    tables = [name for name in names if format_of(Path(name)) in SUFFIXES]
    others = [name for name in names if format_of(Path(name)) not in SUFFIXES]
    shown = [name for name in tables if not os.path.basename(name).startswith("_")]
    of_columns = [
        {*map(fold, Header([], "").named_by(name, declared))} <= {PATH_COLUMN, FOLDER_COLUMN}
        for name, declared in inputs.items()
        if declared.dtype != "bytes"
    ]
    takes_files = len(of_columns) == len(inputs) - 1 and all(of_columns)
    return shown or tables, others if takes_files else []
