"""What `--data` names: a file, a folder or a glob, as one sequence of rows."""

import glob
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from pathlib import Path

from hetero.data.formats import SUFFIXES, Reading, pieces_of
from hetero.data.pieces import Piece
from hetero.data.streams import DataFile, format_of
from hetero.errors import InputError, UnreadableError, did_you_mean
from hetero.spec import InputSpec

logger = logging.getLogger(__name__)

PATH_COLUMN = "path"
_LITTER = ("thumbs.db", "desktop.ini", "_success", "_metadata", "_common_metadata", "__macosx")


class Dataset:
    """Either `tables`, which are read in name order, or other files, which are a row each."""

    def __init__(self, path: Path, reading: Reading, leave_out: Collection[Path] = ()) -> None:
        self._reading = reading
        self._folder, names = _listing(path, {os.path.abspath(each) for each in leave_out})
        tables, self._files = _tables_and_row_files(names, reading.inputs)
        self.has_row_files = bool(self._files)
        if self.has_row_files:
            self.tables = []
        elif tables:
            self.tables = [DataFile(self._folder / name) for name in tables]
        else:
            raise UnreadableError(
                f"{path}: the format is told by the name's ending; use one of {', '.join(SUFFIXES)}"
                ", or other files if the only input is bytes"
            )
        ignored = tables if self.has_row_files else sorted(set(names) - set(tables))
        if ignored:
            why = "are tables, among other files" if self.has_row_files else "are not tables"
            logger.warning(
                "%s: ignoring %d file(s) that %s, such as %r", path, len(ignored), why, ignored[0]
            )

    def pieces(self) -> Iterator[Piece]:
        for table in self.tables:
            for piece in pieces_of(table, self._reading):
                table.check_unchanged()
                yield piece
            table.check_unchanged()
        rows = self._reading.limits.rows
        for start in range(0, len(self._files), rows):
            yield self._piece_of(self._files[start : start + rows])

    def _piece_of(self, names: list[str]) -> Piece:
        for column in set(self._reading.keep) - {PATH_COLUMN}:
            hint = did_you_mean(column, [PATH_COLUMN]) or f"; files have only '{PATH_COLUMN}'"
            raise InputError(f"{self._folder}: there is no column '{column}' for --keep{hint}")
        paths = [os.fsencode(name).decode(errors="backslashreplace") for name in names]
        return Piece(
            len(names),
            lambda row: str(self._folder / paths[row]),
            lambda *_: {},
            {PATH_COLUMN: paths},
            dict.fromkeys(self._reading.inputs, names),
            self._folder,
        )


def files_in(path: Path, inputs: Mapping[str, InputSpec]) -> list[Path]:
    """Those that a `Dataset` would read for these inputs."""
    folder, names = _listing(path, set())
    tables, row_files = _tables_and_row_files(names, inputs)
    return [folder / name for name in row_files or tables]


def _tables_and_row_files(
    names: list[str], inputs: Mapping[str, InputSpec]
) -> tuple[list[str], list[str]]:
    tables = [name for name in names if format_of(Path(name)) in SUFFIXES]
    takes_files = [each.dtype for each in inputs.values()] == ["bytes"]
    others = [name for name in names if format_of(Path(name)) not in SUFFIXES]
    return tables, others if takes_files else []


def _listing(path: Path, left_out: set[str]) -> tuple[Path, list[str]]:
    """A folder, and the files' names within it. Hidden files and systems' litter are left out."""
    if path.is_dir():
        folder, pattern = path, "**"
    elif os.path.lexists(path) or not glob.has_magic(str(path)):
        return path.parent, [path.name]
    else:
        folder = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
        pattern = str(path.relative_to(folder))
    found = [name.split(os.sep) for name in glob.iglob(pattern, root_dir=folder, recursive=True)]
    names = [os.path.join(*parts) for parts in sorted(found) if _is_data(parts)]
    names = [
        name
        for name in dict.fromkeys(names)
        if not (folder / name).is_dir() and os.path.abspath(folder / name) not in left_out
    ]
    if not names:
        raise UnreadableError(f"{path}: there is no file there; check the path")
    return folder, names


def _is_data(parts: list[str]) -> bool:
    return not any(part.lower() in _LITTER for part in parts)
