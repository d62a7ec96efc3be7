"""Refuses, before any work is done, to write where a result or an input would be lost."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hetero.errors import SpecError, UnreadableError

if TYPE_CHECKING:
    from hetero.data.stores import Location
    from hetero.spec import InputSpec, PipelineSpec

_RAYS_COPIES = "/runtime_resources/working_dir_files/"
_DATA = ("data", "validation")


def check_destinations(
    written: "Mapping[str, Location | list[Location] | None]",
    loaded: "PipelineSpec",
    **read: "Location | None",
) -> None:
    """`written` is by flag, and `read` by what the path holds. Flags may share a pipe."""
    given = {what: path for what, path in read.items() if path}
    files_read = cache(lambda: list(_files_read(loaded, given)))
    flags: dict[object, str] = {}
    for flag, paths in written.items():
        for path in filter(None, paths if isinstance(paths, list) else [paths]):
            if isinstance(path, Path):
                check_outlives_job(flag, path)
                if os.path.exists(path) and not os.path.isfile(path):
                    continue
            if (own := _identity(path)) is not None and _is_file(path):
                for what in (what for what, each in files_read() if _identity(each) == own):
                    raise SpecError(f"{path}: this is {what}; name another {flag}")
            else:
                _check_becomes_no_data(flag, path, loaded, given)
            place = path.resolve() if isinstance(path, Path) else path
            if (other := flags.setdefault(place, flag)) != flag:
                raise SpecError(
                    f"{path}: both {other} and {flag} name this file; give each its own"
                )


def check_outlives_job(flag: str, path: "Location | None") -> None:
    """A Ray job's working directory is temporary."""
    from hetero.spec.paths import local_path

    if isinstance(path, Path) and _RAYS_COPIES in str(local_path(path, flag).resolve()):
        raise SpecError(
            f"{path} lies in Ray's copy of the job's working directory, which is thrown away; "
            f"give {flag} an absolute path on a disk that outlives the job"
        )


def check_outside_data(flag: str, folder: "Location", *data: "Location | None") -> None:
    """What is written in a folder of data would be read as data the next time."""
    from hetero.data.stores import resolved

    for source in filter(None, data):
        if resolved(folder).is_relative_to(resolved(source)) and source.is_dir():
            parts = resolved(folder).relative_to(resolved(source)).parts
            if not any(part.startswith(".") for part in parts):
                shown = source.resolve() if isinstance(source, Path) else source
                raise SpecError(f"{folder} lies in the data folder {shown}; name another {flag}")


def is_same_file(one: "Location", other: "Location") -> bool:
    return _identity(one) is not None and _identity(one) == _identity(other)


def _identity(path: "Location") -> object:
    """The same for all names of a file. None for a path that leads nowhere."""
    if not isinstance(path, Path):
        return path
    with contextlib.suppress(OSError, ValueError):
        return (status := path.stat()).st_dev, status.st_ino
    return None


def _is_file(path: "Location") -> bool:
    return os.path.isfile(path) if isinstance(path, Path) else path.is_file()


def _files_read(
    loaded: "PipelineSpec", given: "Mapping[str, Location]"
) -> "Iterator[tuple[str, Location]]":
    for what, path in given.items():
        if _is_file(path):
            yield f"the {what} itself", path
        elif what in _DATA:
            yield from ((f"a file of the {what}", each) for each in _data_files(loaded, path))
    if loaded.weights:
        yield "the weights itself", Path(loaded.weights)
    for module in loaded.modules:
        named = [Path(each) for each in module.args.values() if isinstance(each, str)]
        if module.type.startswith("hf."):
            named += [file for each in named if os.path.isdir(each) for file in each.iterdir()]
        elif ":" in module.type:
            with contextlib.suppress(ImportError, ValueError):  # planning will say why
                found = find_spec(module.type.partition(":")[0])
                named += [Path(found.origin)] if found and found.origin else []
        yield from ((f"a file of module '{module.name}'", each) for each in named)


def _data_files(loaded: "PipelineSpec", path: "Location") -> "Iterable[Location]":
    from hetero.data.reading.dataset import files_in

    with contextlib.suppress(UnreadableError):  # reading it will say why
        return files_in(path, _inputs_read(loaded))
    return ()


def _check_becomes_no_data(
    flag: str, new: "Location", loaded: "PipelineSpec", given: "Mapping[str, Location]"
) -> None:
    for what in filter(given.__contains__, _DATA):
        from hetero.data.reading.dataset import would_read

        with contextlib.suppress(UnreadableError):  # reading it will say why
            if would_read(given[what], _inputs_read(loaded), new):
                raise SpecError(
                    f"{new}: once written, this would be read as a file of the {what} "
                    f"{given[what]}; name another {flag}"
                )


def _inputs_read(loaded: "PipelineSpec") -> "dict[str, InputSpec]":
    needed = loaded.needed([*loaded.outputs, *loaded.evaluated])
    return {name: each for name, each in loaded.inputs.items() if name in needed}
