"""Tables whose columns have names and types of their own, as JSON and Parquet hold them."""

from collections.abc import Callable, Iterable, Mapping
from itertools import compress

from hetero.data.columns import Cells, Conversion, Selection, check_is_one_column, constant, listed
from hetero.data.pieces import Piece, Reading
from hetero.data.stores import Location
from hetero.data.streams import Partition
from hetero.data.tables.columns import Header, fold
from hetero.errors import InputError, UserError
from hetero.spec import InputSpec

Keys = dict[str, bool]
"""In their order, each with whether it holds lists."""


class NamedColumns:
    """Each input has the column of its own name, or `columns` as in a CSV file."""

    def __init__(self, keys: Keys, place: str, reading: Reading) -> None:
        self._place = place
        self._inputs = reading.inputs
        names, header = list(keys), Header(list(keys), place)
        self._by_name = {
            name: _is_under_its_name(name, declared, header, keys)
            for name, declared in reading.inputs.items()
        }
        self.keys_of = {
            name: [
                names[at]
                for at in header.positions(name, InputSpec() if self._by_name[name] else declared)
            ]
            for name, declared in reading.inputs.items()
        }
        self.kept_keys = {each: names[header.position_to_keep(each)] for each in reading.keep}
        self.used = list(dict.fromkeys(key for each in self.keys_of.values() for key in each))
        files = [e for k, v in self._inputs.items() if v.dtype == "bytes" for e in self.keys_of[k]]
        self.wanted = list(dict.fromkeys([*self.used, *self.kept_keys.values()]))
        self.unconverted = {*files, *self.kept_keys.values()}
        self.needed = [
            key
            for name, declared in reading.inputs.items()
            if declared.missing is None
            for key in self.keys_of[name]
        ]
        for name, declared in reading.inputs.items():
            if declared.dtype == "bytes":
                check_is_one_column(name, len(self.keys_of[name]), place)

    def piece(
        self,
        columns: Mapping[str, Cells],
        count: int,
        place: Callable[[int], str],
        folder: Location,
        partitions: Mapping[str, Partition] = {},
        faults: Mapping[int, UserError] = {},
    ) -> Piece:
        """A column that is neither among `columns` nor a partition has nulls."""

        def column(key: str, as_text: bool = False) -> Cells:
            if key in columns:
                return columns[key]
            partition = partitions.get(key, Partition(None, None))
            return constant(partition.text if as_text else partition.value, count)

        files = {name for name, declared in self._inputs.items() if declared.dtype == "bytes"}
        selections = [
            Selection(
                name,
                declared,
                [column(key, declared.is_written_as_text) for key in self.keys_of[name]],
                [f"key '{key:.60}'" for key in self.keys_of[name]],
                self._by_name[name],
            )
            for name, declared in self._inputs.items()
            if name not in files
        ]
        return Piece(
            count,
            place,
            Conversion(selections, self._place, place).convert,
            {name: column(key) for name, key in self.kept_keys.items()},
            {name: listed(column(self.keys_of[name][0])) for name in files},
            folder,
            faults,
        )


def choose_columns(
    own: Keys, of_all: Callable[[], Keys], place: str, reading: Reading
) -> NamedColumns:
    """By a file's `own` first keys where those settle it, and else by the keys of all the data."""
    header = Header(list(own), place)
    named = [e for item in reading.inputs.items() for e in header.named_by(*item)]
    has_range = any(map(header.is_range, reading.inputs.values()))
    is_settled = not has_range and all(map(header.has, [*named, *reading.keep]))
    return NamedColumns(own if is_settled else of_all(), place, reading)


def merged(lists_of_keys: Iterable[Keys]) -> Keys:
    """A key that is new comes after the one that it follows where it first appears."""
    following: dict[str | None, str | None] = {None: None}
    holds_lists: Keys = {}
    for keys in lists_of_keys:
        before = None
        for key in () if keys.keys() <= holds_lists.keys() else keys:
            if key not in following:
                following[key], following[before] = following[before], key
                holds_lists[key] = False
            before = key
        holds_lists.update(dict.fromkeys(compress(keys, keys.values()), True))
    ordered, key_or_end = {}, following[None]
    while key_or_end is not None:
        ordered[key_or_end], key_or_end = holds_lists[key_or_end], following[key_or_end]
    return ordered


def lacking(key: str, place: str) -> InputError:
    return InputError(f"{place}: '{key}' is missing; add it, or give its input a `missing` value")


def _is_under_its_name(name: str, declared: InputSpec, header: Header, keys: Keys) -> bool:
    """A key with the input's name holds its whole row, unless it is one of its `columns`."""
    if declared.columns is None or not header.has(name):
        return declared.columns is None
    columns = header.named_by(name, declared)
    if all(map(header.has, columns)):
        return [*map(fold, columns)] == [fold(name)]
    is_list = any(keys[key] for key in keys if fold(key) == fold(name))
    return is_list or not any(map(header.has, columns))
