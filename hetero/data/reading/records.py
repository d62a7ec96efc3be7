"""Selects the columns of a table whose columns have names and types, as in JSON and Parquet."""

from collections.abc import Callable, Iterable, Mapping
from itertools import compress

from hetero.data.reading.files import DataFile, Partition
from hetero.data.reading.header import Header, fold
from hetero.data.reading.pieces import Reading
from hetero.data.reading.selection import Selection
from hetero.data.stores import Location
from hetero.errors import InputError
from hetero.spec import InputSpec
from hetero.spec.inputs import TOOLS

Keys = dict[str, bool]
"""In their order, each with whether it holds lists."""


def select_in_file(
    file: DataFile, first_keys: Keys, all_keys: Callable[[], Keys], reading: Reading
) -> Selection:
    """By the file's first keys where those settle it, and else by the keys of all the data."""
    partitions = {key: value for key, value in file.partitions.items() if key not in first_keys}
    keys = first_keys | dict.fromkeys(partitions, False)
    header = Header(list(keys), str(file.path))
    named = [column for item in reading.inputs.items() for column in header.named_by(*item)]
    has_range = any(map(header.is_range, reading.inputs.values()))
    if has_range or not all(map(header.has, [*named, *reading.keep])):
        keys = all_keys()
    return select(keys, reading, file.path, file.path.parent, partitions)


def select(
    keys: Keys,
    reading: Reading,
    path: Location,
    folder: Location,
    partitions: Mapping[str, Partition],
) -> Selection:
    """Each input has the column of its own name, or `columns` as in a CSV file."""
    names, header = list(keys), Header(list(keys), str(path))
    by_input, whole_rows = {}, []
    for name, declared in reading.inputs.items():
        if _is_under_its_name(name, declared, header, keys):
            whole_rows.append(name)
            by_input[name] = [names[header.position(name, name)]]
        else:
            by_input[name] = [names[position] for position in header.positions(name, declared)]
    kept = {column: names[header.position_to_keep(column)] for column in reading.keep}
    describe = "key '{:.60}'".format
    return Selection(
        reading, path, folder, by_input, kept, describe, partitions, whole_rows, tools=TOOLS
    )


def required_keys(selection: Selection) -> list[str]:
    """Those that every row must have, since their inputs have no `missing` value."""
    inputs = selection.reading.inputs
    keys = (key for name in inputs if inputs[name].missing is None for key in selection.keys[name])
    return [key for key in keys if key not in selection.partitions]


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
