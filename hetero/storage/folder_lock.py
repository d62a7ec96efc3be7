"""One process at a time in a folder. The kernel frees the lock, however its holder ends."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from hetero.errors import CheckpointError, ConflictError


@contextlib.contextmanager
def locked_folder(folder: Path, holder: str) -> Iterator[None]:
    """Create the folder and hold it. `holder` says what kind of process might have it already."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / ".lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(
                f"{folder} is in use by another {holder}; stop that one, or name another folder"
            ) from None
        except OSError as error:
            cause = "it is a file" if folder.is_file() else error.strerror
            raise CheckpointError(
                f"cannot write in the folder {folder} ({cause}); name another"
            ) from None
        yield
