"""Refuses, before any work is done, to write where a result or an input would be lost."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hetero.errors import SpecError, UnreadableError

if TYPE_CHECKING:
    from hetero.spec import PipelineSpec

_RAYS_COPIES = "/runtime_resources/working_dir_files/"


def check_destinations(
    written: Mapping[str, Path | list[Path] | None], loaded: "PipelineSpec", **read: Path | None
) -> None:
    """`written` is by flag, and `read` by what the path holds. Flags may share a pipe."""
    from hetero.spec.paths import local_path

    given = {what: local_path(path, f"the {what}") for what, path in read.items() if path}
    flags: dict[Path, str] = {}
    for flag, paths in written.items():
        for path in filter(None, paths if isinstance(paths, list) else [paths]):
            check_outlives_job(flag, path)
            if os.path.exists(path) and not os.path.isfile(path):
                continue
            for what, each in _files_read(loaded, given) if os.path.exists(path) else ():
                if os.path.exists(each) and path.samefile(each):
                    raise SpecError(f"{path}: this is {what}; name another {flag}")
            if (other := flags.setdefault(path.resolve(), flag)) != flag:
                raise SpecError(
                    f"{path}: both {other} and {flag} name this file; give each its own"
                )


def check_outlives_job(flag: str, path: Path | None) -> None:
    """A Ray job's working directory is temporary."""
    from hetero.spec.paths import local_path

    if path is not None and _RAYS_COPIES in str(local_path(path, flag).resolve()):
        raise SpecError(
            f"{path} lies in Ray's copy of the job's working directory, which is thrown away; "
            f"give {flag} an absolute path on a disk that outlives the job"
        )


def check_outside_data(flag: str, folder: Path, *data: Path | None) -> None:
    """What is written in a folder of data would be read as data the next time."""
    for each in (each.resolve() for each in data if each and each.is_dir()):
        if folder.resolve().is_relative_to(each):
            parts = folder.resolve().relative_to(each).parts
            if not any(part.startswith(".") for part in parts):
                raise SpecError(f"{folder} lies in the data folder {each}; name another {flag}")


def _files_read(loaded: "PipelineSpec", given: Mapping[str, Path]) -> Iterator[tuple[str, Path]]:
    for what, path in given.items():
        if os.path.exists(path) and not os.path.isdir(path):
            yield f"the {what} itself", path
        elif what in ("data", "validation"):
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


def _data_files(loaded: "PipelineSpec", path: Path) -> Iterable[Path]:
    from hetero.data.dataset import files_in

    needed = loaded.needed(loaded.outputs)
    with contextlib.suppress(UnreadableError):  # reading it will say why
        return files_in(path, {k: v for k, v in loaded.inputs.items() if k in needed})
    return ()
