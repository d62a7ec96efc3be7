"""Which of a table's columns feed each input, and which are kept, whatever the file's format."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from hetero.data.batches import Batch
from hetero.data.input_errors import ElementError
from hetero.data.reading.arrow_columns import Cells, listed
from hetero.data.reading.conversion import from_columns
from hetero.data.reading.files import Partition
from hetero.data.reading.pieces import Piece, Place, Reading
from hetero.data.stores import Location
from hetero.errors import InputError, UserError
from hetero.spec import InputSpec

Key = Any
"""Of a column: its name, or in delimited text its position, as names may repeat there."""


@dataclass
class Selection:
    reading: Reading
    path: Location  # of the table
    folder: Location  # to which the paths in its cells are relative
    keys: Mapping[str, Sequence[Key]]  # by input
    kept: Mapping[str, Key]  # by the name that --keep gives
    describe: Callable[[Key], str]  # as an error names the column
    partitions: Mapping[Key, Partition]
    whole_rows: Collection[str] = ()  # the inputs whose one column holds rows in their own shape
    parse_numbers: Callable[[InputSpec, list[Cells]], list[Cells]] | None = None  # of texts
    tools: Key | None = None  # the column that may hold the conversations' tools

    def __post_init__(self) -> None:
        for name, declared in self.reading.inputs.items():
            if (declared.is_list or declared.ragged) and len(self.keys[name]) > 1:
                raise InputError(
                    f"{self.path}: input '{name}' holds one text a row, but gets "
                    f"{len(self.keys[name])} columns; give it one in `columns`, or pass "
                    "--delimiter none if each line is one text",
                    f"inputs.{name}",
                )

    @property
    def wanted(self) -> list[Key]:
        """The columns to read from the file."""
        names = self.reading.inputs if self.reading.converts else self.reading.file_inputs
        keys = [*(key for name in names for key in self._keys_of(name)), *self.kept.values()]
        return [key for key in dict.fromkeys(keys) if key not in self.partitions]

    def piece(
        self,
        columns: Mapping[Key, Cells],
        count: int,
        place: Place,
        faults: Mapping[int, UserError] = {},
    ) -> Piece:
        """A column that is neither among `columns` nor a partition has nulls."""

        def column(key: Key, as_text: bool) -> Cells:
            if key in columns:
                return columns[key]
            text, value = self.partitions.get(key, Partition(None, None))
            if as_text:
                return pa.repeat(text or "", count)
            return pa.repeat(pa.scalar(value, pa.int32() if type(value) is int else None), count)

        files = self.reading.file_inputs
        return Piece(
            count,
            place,
            partial(self._convert, column, place),
            {name: column(key, as_text=False) for name, key in self.kept.items()},
            {name: listed(column(self.keys[name][0], as_text=True)) for name in files},
            self.folder,
            faults,
        )

    def _keys_of(self, name: str) -> Sequence[Key]:
        """With the tools, unless that column is an input's own or a partition."""
        if self.reading.inputs[name].dtype != "messages" or self.tools is None:
            return self.keys[name]
        is_taken = any(self.tools in keys for keys in [self.partitions, *self.keys.values()])
        return self.keys[name] if is_taken else [*self.keys[name], self.tools]

    def _convert(
        self, column: Callable[[Key, bool], Cells], place: Place, start: int, stop: int
    ) -> Batch:
        values = {}
        for name, declared in self.reading.inputs.items():
            if declared.dtype == "bytes":
                continue
            keys, rows = self.keys[name], stop - start
            as_text = declared.is_written_as_text or self.parse_numbers is not None
            columns = [column(key, as_text)[start:stop] for key in self._keys_of(name)]
            try:
                if self.parse_numbers and not declared.is_written_as_text:
                    columns = self.parse_numbers(declared, columns)
                values[name] = from_columns(name, declared, columns, rows, name in self.whole_rows)
            except ElementError as error:
                row, index = divmod(error.position[0], len(keys))
                cell = f"{place(start + row)}, {self.describe(keys[index])}"
                raise InputError(f"{cell}: {error.fault}", f"inputs.{name}") from None
            except InputError as error:
                where = place(start) if rows == 1 else self.path
                raise InputError(f"{where}: {error}", error.field) from None
        return values
