"""Rows that are maps from keys to values, as JSON and Parquet hold them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hetero.data.batches import Batch
from hetero.data.cells import conform_written
from hetero.data.conforming import conform
from hetero.data.input_errors import ElementError
from hetero.data.pieces import Piece
from hetero.data.tables.columns import Header, fold, shape_of_table
from hetero.errors import InputError, UserError
from hetero.spec import InputSpec


class RecordReader:
    """Each record has a key for each input, or keys like the columns of a CSV file."""

    def __init__(
        self,
        path: Path,
        unit: str,
        example: Mapping[str, Any],
        place: str,
        inputs: Mapping[str, InputSpec],
        keep: Sequence[str],
    ) -> None:
        """Keys are chosen from the `example`, which is at `place`. `unit` is "row" or "line"."""
        self._path = path
        self._unit = unit
        self._inputs = inputs
        keys, header = list(example), Header(list(example), place)
        self._by_name = {
            name: _is_under_its_name(name, declared, header, example)
            for name, declared in inputs.items()
        }
        self.keys_of = {
            name: [
                keys[at]
                for at in header.positions(name, InputSpec() if self._by_name[name] else declared)
            ]
            for name, declared in inputs.items()
        }
        self.kept_keys = {column: keys[header.position_to_keep(column)] for column in keep}
        for name, declared in inputs.items():
            if declared.dtype == "bytes" or declared.ragged:
                shape_of_table(name, InputSpec(shape=[-1]), 1, len(self.keys_of[name]), place)

    def piece(
        self, records: Sequence[Any], numbers: Sequence[int], faults: Mapping[int, UserError]
    ) -> Piece:
        def column(key: str) -> list[Any]:
            return [each.get(key) if isinstance(each, dict) else None for each in records]

        files = [name for name, declared in self._inputs.items() if declared.dtype == "bytes"]
        return Piece(
            len(records),
            lambda row: self._place(numbers[row]),
            lambda start, stop: self._convert(records[start:stop], numbers[start:stop]),
            {name: column(key) for name, key in self.kept_keys.items()},
            {name: column(self.keys_of[name][0]) for name in files},
            self._path.parent,
            faults,
        )

    def _place(self, number: int) -> str:
        return f"{self._path}, {self._unit} {number}"

    def _convert(self, records: Sequence[Any], numbers: Sequence[int]) -> Batch:
        def field_of(record: Any, number: int, key: str, may_lack: bool) -> Any:
            try:
                return record[key]
            except (KeyError, TypeError):
                if may_lack and isinstance(record, dict):
                    return None
                raise InputError(f"{self._place(number)}: '{key}' is missing; add it") from None

        values: Batch = {}
        place = self._place(numbers[0]) if len(records) == 1 else str(self._path)
        for name, declared in self._inputs.items():
            if declared.dtype == "bytes":
                continue
            chosen, by_name = self.keys_of[name], self._by_name[name] or declared.ragged
            may_lack = declared.missing is not None
            pairs = zip(records, numbers, strict=True)
            rows = [[field_of(*pair, key, may_lack) for key in chosen] for pair in pairs]
            try:
                table = [row[0] for row in rows] if by_name else rows
                if declared.ragged:
                    values[name] = conform_written(name, declared, table)
                    continue
                value = conform(name, declared.model_copy(update={"shape": None}), table)
            except ElementError as error:
                key = chosen[0 if by_name else min(error.position[1], len(chosen) - 1)]
                row_place = self._place(numbers[error.position[0]])
                raise InputError(f"{row_place}, key '{key}': {error.fault}", error.field) from None
            except InputError as error:
                raise InputError(f"{place}: {error}", error.field) from None
            if not isinstance(value, list) and value.ndim == (1 if by_name else 2):
                value = value.reshape(shape_of_table(name, declared, len(rows), len(chosen), place))
            try:
                values[name] = conform(name, declared, value)
            except InputError as error:
                raise InputError(f"{place}: {error}", error.field) from None
        return values


def with_all_keys(
    example: dict[str, Any], records: Sequence[Any], inputs: Mapping[str, InputSpec]
) -> dict[str, Any]:
    """Where records may leave keys out: the example with those that it lacks, in their places."""
    if all(declared.missing is None for declared in inputs.values()):
        return example
    for record in records:
        if isinstance(record, dict) and record.keys() - example.keys():
            keys, place = list(example), 0
            for key in record:
                if key not in example:
                    keys.insert(place, key)
                place = keys.index(key) + 1
            example = {key: example.get(key, record.get(key)) for key in keys}
    return example


def _is_under_its_name(
    name: str, declared: InputSpec, header: Header, record: Mapping[str, Any]
) -> bool:
    """A key with the input's name holds its whole row, unless it is one of its `columns`."""
    if declared.columns is None or not header.has(name):
        return declared.columns is None
    columns = header.named_by(name, declared)
    if all(map(header.has, columns)):
        return [*map(fold, columns)] == [fold(name)]
    is_list = any(isinstance(record[key], list) for key in record if fold(key) == fold(name))
    return is_list or not any(map(header.has, columns))
