"""What `--data` names: a file, a folder or a glob, as one sequence of rows."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import pyarrow as pa

from hetero.data.formats import SUFFIXES, Tables
from hetero.data.listing import listing, partitions_of
from hetero.data.pieces import Piece, Reading
from hetero.data.records import NamedColumns
from hetero.data.stores import Location, Url
from hetero.data.streams import DataFile, format_of
from hetero.data.tables.columns import Header, fold
from hetero.errors import UnreadableError
from hetero.spec import InputSpec

logger = logging.getLogger(__name__)

PATH_COLUMN, FOLDER_COLUMN = "path", "folder"


class Dataset:
    """Either `tables`, which are read in name order, or other files, which are a row each."""

    def __init__(
        self, path: Location, reading: Reading, leave_out: Collection[Location] = ()
    ) -> None:
        self._reading = reading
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
        reader = Tables(self.tables, self._reading._replace(converts=converts))
        for table in self.tables:
            for piece in reader.pieces_of(table):
                table.check_unchanged()
                yield piece
            table.check_unchanged()
        rows = self._reading.limits.rows
        for start in range(0, len(self._files), rows):
            yield self._piece_of(self._files[start : start + rows])

    def _piece_of(self, names: list[str]) -> Piece:
        """A table of the files' paths, and of the names of the folders that hold them."""
        folder, reading = self._folder, self._reading
        paths = [os.fsencode(name).decode(errors="backslashreplace") for name in names]
        own_name = folder.name if isinstance(folder, Url) else Path(os.path.abspath(folder)).name
        folders = [os.path.basename(os.path.dirname(each)) or own_name for each in paths]
        columns = {PATH_COLUMN: pa.array(paths), FOLDER_COLUMN: pa.array(folders)}
        others = {name: each for name, each in reading.inputs.items() if each.dtype != "bytes"}
        keep = list(dict.fromkeys([PATH_COLUMN, *reading.keep]))
        chosen = NamedColumns(
            dict.fromkeys(columns, False), str(folder), reading._replace(inputs=others, keep=keep)
        )
        piece = chosen.piece(columns, len(names), lambda row: str(folder / paths[row]), folder)
        piece.files = dict.fromkeys(reading.inputs.keys() - others.keys(), names)
        return piece


def files_in(path: Location, inputs: Mapping[str, InputSpec]) -> list[Location]:
    """Those that a `Dataset` would read for these inputs."""
    folder, names = listing(path)
    tables, row_files = _tables_and_row_files(names, inputs)
    return [folder / name for name in row_files or tables]


def _tables_and_row_files(
    names: list[str], inputs: Mapping[str, InputSpec]
) -> tuple[list[str], list[str]]:
    """A table such as `_manifest.json` is a writer's own. A camera's `_DSC1.jpg` is not."""
    tables = [name for name in names if format_of(Path(name)) in SUFFIXES]
    others = [name for name in names if format_of(Path(name)) not in SUFFIXES]
    shown = [name for name in tables if not os.path.basename(name).startswith("_")]
    of_columns = [
        {*map(fold, Header([], "").named_by(name, each))} <= {PATH_COLUMN, FOLDER_COLUMN}
        for name, each in inputs.items()
        if each.dtype != "bytes"
    ]
    takes_files = len(of_columns) == len(inputs) - 1 and all(of_columns)
    return shown or tables, others if takes_files else []
