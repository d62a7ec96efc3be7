"""Writing a file whole or not at all, and finding out beforehand whether that can be done."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hetero.data.stores import Location, Url
from hetero.errors import SpecError, StorageError, fix_for
from hetero.scratch import scratch_folder

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def check_writable(path: Location, in_place: bool) -> None:
    """Raise unless the file can be written. It changes no file.

    Unless `in_place`, the writer will make a new file beside it, and so needs the folder too.
    """
    if isinstance(path, Url):
        path.check_bucket()
        return
    try:
        if path.is_dir():
            raise SpecError(f"{path}: this is a folder; name a file in it")
        if not path.parent.is_dir():
            raise SpecError(f"{path}: there is no folder {path.parent}; create it first")
        if not path.exists() or (path.is_file() and not in_place):
            trial = _partial_beside(path.resolve())
            trial.touch(exist_ok=False)
            trial.unlink()
        elif path.is_file():
            path.open("ab").close()
        elif not os.access(path, os.W_OK):  # To open a pipe and close it would end its reader.
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        kind = StorageError if error.errno in _NO_ROOM else SpecError
        raise kind(_cannot_write(path, error)) from None


@contextlib.contextmanager
def replacing(path: Location, draft: Path | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. `draft` must be on the same disk."""
    if isinstance(path, Url):
        with scratch_folder("hetero-output-") as folder:
            with replacing(whole := (draft or folder / "draft").with_suffix(".whole")) as file:
                yield file
            path.upload(whole)
        return
    draft = draft or _partial_beside(path)
    try:
        with draft.open("wb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)  # a private file stays private
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Location, data: bytes) -> None:
    """The file is whole or is left as it was. A pipe or a device is simply written to."""
    try:
        if isinstance(path, Path) and path.exists() and not path.is_file():
            path.write_bytes(data)
        else:
            with replacing(path if isinstance(path, Url) else path.resolve()) as file:
                file.write(data)
    except OSError as error:
        raise StorageError(_cannot_write(path, error)) from None


def _cannot_write(path: Location, error: OSError) -> str:
    return f"{path}: cannot be written ({error.strerror or error}); {fix_for(error)}"


def _partial_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.partial")
