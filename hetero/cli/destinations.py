"""Refuses, before any work is done, to write where a result or an input would be lost."""

import os
from collections.abc import Mapping
from pathlib import Path

from hetero.errors import SpecError

_RAYS_COPIES = "/runtime_resources/working_dir_files/"


def check_destinations(written: Mapping[str, Path | None], **read: Path | str | None) -> None:
    """`written` is by flag, and `read` by what the file holds. Flags may share a pipe."""
    inputs = {what: Path(path) for what, path in read.items() if path and os.path.isfile(path)}
    flags: dict[Path, str] = {}
    for flag, path in written.items():
        check_outlives_job(flag, path)
        if path is None or (os.path.exists(path) and not os.path.isfile(path)):
            continue
        for what, each in inputs.items():
            if os.path.exists(path) and path.samefile(each):
                raise SpecError(f"{path}: this is the {what} itself; name another {flag}")
        if (other := flags.setdefault(path.resolve(), flag)) != flag:
            raise SpecError(f"{path}: both {other} and {flag} name this file; give each its own")


def check_outlives_job(flag: str, path: Path | None) -> None:
    """A Ray job's working directory is temporary."""
    if path is not None and _RAYS_COPIES in str(path.resolve()):
        raise SpecError(
            f"{path} lies in Ray's copy of the job's working directory, which is thrown away; "
            f"give {flag} an absolute path on a disk that outlives the job"
        )
