"""The files that a path, a folder or a glob names, as Spark, pandas and Ray Data lay them out."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from hetero.data.reading.files import Partition
from hetero.data.stores import Location, Url, resolved
from hetero.errors import UnreadableError

_LITTER = ("thumbs.db", "desktop.ini", "_success", "_metadata", "_common_metadata", "__macosx")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INT32 = re.compile(r"-?\d{1,9}")
# Their folders hold deleted and outdated rows too, and only a log tells which.
_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/version-hint.text": "an Iceberg"}


def listing(path: Location, leave_out: Collection[Location] = ()) -> tuple[Location, list[str]]:
    """A folder, and the files' names within it. Hidden files and systems' litter are left out."""
    if (searched := _folder_and_pattern(path)) is None:
        if isinstance(path, Url) and not path.is_file():
            path.check_bucket()
            raise UnreadableError(f"{path}: there is no file there; check the path")
        return path.parent, [path.name]
    folder, pattern = searched
    found = sorted({tuple(name.split("/")) for name in _matching(folder, pattern)})
    _refuse_logged_tables(folder, found)
    left_out = set(map(_absolute, leave_out))
    names = ["/".join(parts) for parts in found if _is_data(parts, pattern)]
    names = [name for name in names if not left_out or _absolute(folder / name) not in left_out]
    if not names:
        raise UnreadableError(f"{path}: there is no file there; check the path")
    return folder, names


def name_in_listing(path: Location, file: Location) -> str | None:
    """What `listing` would call the file, once it is there. None if it would not be listed."""
    if (searched := _folder_and_pattern(path)) is None:
        return None
    top, pattern, own = resolved(searched[0]), searched[1], resolved(file)
    parts = own.relative_to(top).parts if own.is_relative_to(top) else ()
    is_listed = parts and _matches(parts, pattern.split("/")) and _is_data(parts, pattern)
    return "/".join(parts) if is_listed else None


def partitions_of(names: Sequence[str]) -> list[dict[str, Partition]]:
    """For each file, the columns of Hive's `key=value` folders. Whole numbers are numbers."""
    texts = [
        {
            unquote(key): None if value == _NULL else unquote(value)
            for key, equals, value in (part.partition("=") for part in name.split("/")[:-1])
            if key and equals
        }
        for name in names
    ]
    keys = dict.fromkeys(key for each in texts for key in each)
    numeric = {key for key in keys if all(_INT32.fullmatch(e.get(key) or "0") for e in texts)}

    def typed(key: str, text: str | None) -> Partition:
        return Partition(text, text if key not in numeric else int(text) if text else None)

    return [{key: typed(key, each.get(key)) for key in keys} for each in texts]


def _folder_and_pattern(path: Location) -> tuple[Location, str] | None:
    """None if it names one file."""
    whole = path.key if isinstance(path, Url) else path
    if path.is_dir():
        return path, "**"
    if not glob.has_magic(str(whole)) or (isinstance(path, Path) and os.path.lexists(path)):
        return None
    folder, fixed = path, list(takewhile(lambda part: not glob.has_magic(part), whole.parts))
    for _ in whole.parts[len(fixed) :]:
        folder = folder.parent
    return folder, "/".join(whole.parts[len(fixed) :])


def _matching(folder: Location, pattern: str) -> list[str]:
    if isinstance(folder, Url):
        return [name for name in folder.files() if _matches(name.split("/"), pattern.split("/"))]
    found = glob.iglob(pattern, root_dir=folder, recursive=True)
    return [name for name in found if not (folder / name).is_dir()]


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """As `glob` does, for the keys of a store."""
    if not (parts and pattern):
        return not parts and all(each == "**" for each in pattern)
    is_shown = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or (is_shown and _matches(parts[1:], pattern))
    return is_shown and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _is_data(parts: Sequence[str], pattern: str) -> bool:
    """A folder such as `_temporary` is a writer's own, unless the pattern names it."""
    is_hidden = any(each.startswith("_") and each not in pattern.split("/") for each in parts[:-1])
    return not (is_hidden or any(part.lower() in _LITTER for part in parts))


def _refuse_logged_tables(folder: Location, found: Sequence[tuple[str, ...]]) -> None:
    for parts in found:
        is_iceberg = parts[-2:-1] == ("metadata",) and parts[-1].endswith(".metadata.json")
        if is_iceberg or "_delta_log" in parts:
            raise _logged_table(folder, "an Iceberg" if is_iceberg else "a Delta")
    for log, kind in _LOGS.items():
        if (folder / log).is_dir() or (folder / log).is_file():
            raise _logged_table(folder, kind)


def _logged_table(folder: Location, kind: str) -> UnreadableError:
    return UnreadableError(
        f"{folder}: this holds {kind} table, whose files include deleted rows; export it as "
        "plain Parquet"
    )


def _absolute(path: Location) -> str | PurePosixPath:
    return path.key if isinstance(path, Url) else os.path.abspath(path)
