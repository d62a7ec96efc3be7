"""A failure of the file system as a `StorageError`, with the fix that suits its cause."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from hetero.errors import HeteroError, StorageError

_FIXES = {
    errno.ENOSPC: "free some space on its disk",
    errno.EDQUOT: "free some space on its disk, or raise the quota",
    errno.EFBIG: "raise the server's limit on the size of a file",
    errno.EMFILE: "try again, or raise the server's limit on open files",
    errno.ENFILE: "try again, or raise the system's limit on open files",
    errno.EIO: "check its disk",
}


@contextmanager
def explaining_os_errors(action: str) -> Iterator[None]:
    """`action` follows "cannot", and names the place."""
    try:
        yield
    except HeteroError:  # a DeadlineError is an OSError too
        raise
    except OSError as error:
        fix = _FIXES.get(
            error.errno or 0, "see that the folder is there and the server may write it"
        )
        raise StorageError(f"cannot {action} ({error.strerror or error}); {fix}") from error
