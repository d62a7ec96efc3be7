"""Every error that hetero raises. A message is one sentence: the place, the cause, the fix."""

import errno
import importlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, ClassVar, Self


class HeteroError(Exception):
    """The base of hetero's errors. `field` is the spec field or input at fault, if one is."""

    code: ClassVar[str] = "internal"
    _by_code: ClassVar[dict[str, type["HeteroError"]]] = {}

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    def __init_subclass__(cls) -> None:
        HeteroError._by_code.setdefault(cls.code, cls)

    @classmethod
    def at(cls, field: str, cause: str) -> Self:
        """An error whose message starts with the field at fault."""
        return cls(f"{field}: {cause}", field)

    def again(self) -> "HeteroError":
        """The same error for another caller, who must not share this one's traceback."""
        return HeteroError.from_code(self.code, str(self), self.field).with_notes(self.notes)

    def reworded(self, message: str) -> Self:
        return type(self)(message, self.field).with_notes(self.notes)

    @property
    def notes(self) -> list[str]:
        """The traceback of a user's module, if one raised. Python prints it below the message."""
        return getattr(self, "__notes__", [])

    def with_notes(self, notes: Iterable[str]) -> Self:
        for note in notes:
            self.add_note(note)
        return self

    @staticmethod
    def from_code(code: str, message: str, field: str | None = None) -> "HeteroError":
        """Rebuild an error that was raised in another process."""
        return HeteroError._by_code.get(code, HeteroError)(message, field)


class UserError(HeteroError):
    """What the user gave is wrong, and the same call will fail again."""

    code = "invalid"


class UnreadableError(UserError, ValueError):
    """A file or a request body cannot be parsed."""

    code = "unreadable"


class SpecError(UserError, ValueError):
    """A spec, a device map or an option is wrong."""

    code = "invalid_spec"


class InputError(UserError, ValueError):
    """An input or a weight has the wrong name, shape, type or value."""

    code = "invalid_input"


class ConversionError(UserError, TypeError):
    """A value cannot be converted to the device or type asked for."""

    code = "cannot_convert"


class ModuleError(UserError, RuntimeError):
    """A module raised, or a training step gave no usable loss."""

    code = "module_failed"


class GpuMemoryError(ModuleError):
    """A GPU ran out of memory, and no smaller batch could stand in."""

    code = "out_of_gpu_memory"


class PlacementError(UserError):
    """The cluster has no room for the workers."""

    code = "cannot_place"


class CheckpointError(UserError):
    """A checkpoint or a state folder is damaged, or belongs to something else."""

    code = "bad_checkpoint"


class OtherModelError(CheckpointError):
    """Stored weights are another model's."""


class UnauthorizedError(UserError):
    """The token is missing or wrong."""

    code = "unauthorized"


class NotAllowedError(UserError):
    """The operator has not allowed this."""

    code = "not_allowed"


class NotFoundError(UserError):
    """No pipeline has this name."""

    code = "not_found"


class ConflictError(UserError):
    """A name, a key or a folder is already in use."""

    code = "conflict"


class TooLargeError(UserError):
    """A limit on size or number is exceeded."""

    code = "too_large"


class QueueFullError(HeteroError):
    """Too many requests are waiting; try again later."""

    code = "queue_full"


class DeadlineError(HeteroError, TimeoutError):
    """The work did not finish in time."""

    code = "deadline"


class WorkerLostError(HeteroError):
    """A worker died or hung, and took this call with it."""

    code = "worker_lost"
    step: int | None = None  # the optimizer step to which a split model has gone back, if it has


class UnavailableError(HeteroError):
    """The pipeline is closed, or has failed for good."""

    code = "unavailable"


class ClusterError(HeteroError):
    """Ray cannot be started or reached, or a node cannot run hetero."""

    code = "cluster"


class KernelError(HeteroError):
    """The CUDA kernel cannot be compiled, loaded or launched."""

    code = "kernel"


class StorageError(HeteroError):
    """A write failed, as on a full disk. Nothing was acknowledged."""

    code = "storage"


class ResourceError(StorageError):
    """A process is out of memory or file descriptors, or a message between two was lost."""

    code = "out_of_resources"


class WireError(HeteroError):
    """A frame between two processes is malformed."""

    code = "wire"


SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""The numbers of the `OSError`s that say nothing about the file, and may not come again."""

_FIXES = {
    errno.ENOSPC: "free some space on its disk",
    errno.EDQUOT: "free some space on its disk, or raise the quota",
    errno.EFBIG: "raise this process's limit on the size of a file",
    errno.EMFILE: "try again, or raise this process's limit on open files",
    errno.ENFILE: "try again, or raise the system's limit on open files",
    errno.ENOMEM: "try again, or free some memory",
    errno.EIO: "check its disk",
}


def fix_for(error: OSError) -> str:
    return _FIXES.get(error.errno or 0, "see that the folder is there and may be written")


def storage_error(action: str, error: OSError) -> StorageError:
    """`action` follows "cannot", and names the place."""
    kind = ResourceError if error.errno in SHORTAGES else StorageError
    return kind(f"cannot {action} ({error.strerror or error}); {fix_for(error)}")


@contextmanager
def explaining_os_errors(action: str) -> Iterator[None]:
    try:
        yield
    except HeteroError:  # a DeadlineError is an OSError too
        raise
    except OSError as error:
        raise storage_error(action, error) from error


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """A module that only one of hetero's extras brings."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise SpecError(f"{purpose} needs {package}; install hetero[{extra}]") from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a sentence that suggests the nearest choice, or "" if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), by_folded, n=1)
    return f"; did you mean '{by_folded[nearest[0]]}'?" if nearest else ""


def suggest(word: str, choices: Collection[str]) -> str:
    """As `did_you_mean`, but it lists the choices if none is near."""
    return did_you_mean(word, choices) or f"; use one of {', '.join(choices)}"


def summarize(error: BaseException) -> str:
    """Someone else's exception, on one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
