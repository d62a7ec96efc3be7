"""A folder in an object store whose files are replaced together or not at all.

A store has no renaming and no locks. So each save goes to a new folder, `saves/NUMBER-RANDOM/`,
and counts once its last object, `complete.json`, is there. The last complete one by name is the
folder's state, and only saves before it are ever deleted: no kill and no second writer can spoil
it. Its files are then copied to the top, for those who want just one of them.
"""

import contextlib
import json
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from hetero.data.stores import Url, opened, remove_folder
from hetero.data.writing import write_atomically
from hetero.errors import CheckpointError, ConflictError, UnreadableError
from hetero.scratch import scratch_folder

VERSION = 1
_SAVES, _COMPLETE, _COPIED = "saves", "complete.json", "copied"


class StoredFolder:
    """`local` is a copy of those of `names` that are there, to be changed and then uploaded."""

    def __init__(self, url: Url, local: Path, names: Sequence[str]) -> None:
        self.url, self.local, self._names = url, local, names
        self._saves = url / _SAVES
        url.check_bucket()
        if url.is_file():
            raise CheckpointError(f"{url} is a file, but a checkpoint is a folder")
        self._base = self._latest()
        while not self._download():
            self._base = self._latest()
        self._stamps = self._local_stamps()

    def check_writable(self) -> None:
        write_atomically(trial := self._saves / f"0-{uuid.uuid4().hex}" / "trial", b"")
        remove_folder(trial.parent)

    def upload(self) -> None:
        """Raises `ConflictError` if someone else has saved since this last read or wrote."""
        self._check_is_latest()
        number = int(self._base.partition("-")[0]) + 1 if self._base else 1
        save, stamps = f"{number:012}-{uuid.uuid4().hex}", self._local_stamps()
        try:
            for name, stamp in stamps.items():
                if self._base and self._stamps.get(name) == stamp:
                    (self._saves / self._base / name).copy_to(self._saves / save / name)
                else:
                    (self._saves / save / name).upload(self.local / name)
        except UnreadableError:
            self._check_is_latest()
            raise
        contents = json.dumps({"version": VERSION, "files": list(stamps)})
        write_atomically(self._saves / save / _COMPLETE, contents.encode())
        self._base, self._stamps = save, stamps
        self.tidy()
        self._check_is_latest()

    def tidy(self) -> None:
        """Copies the latest save to the top and deletes earlier ones, unless that was done."""
        save = self._latest()
        is_copied = save is None or (self._saves / save / _COPIED).is_file()
        while save is not None and not is_copied:
            try:
                for name in self._files_of(save):
                    (self._saves / save / name).copy_to(self.url / name)
                write_atomically(self._saves / save / _COPIED, b"")
            except UnreadableError:
                if self._latest() == save:
                    raise
            # If a later one has come meanwhile, these copies may have landed on top of its own.
            copied, save = save, self._latest()
            is_copied = save == copied
        for other in {name.partition("/")[0] for name in self._saves.files()}:
            if save is not None and other < save:
                remove_folder(self._saves / other)

    def _download(self) -> bool:
        """False if the save was superseded meanwhile. A folder that was copied in has no saves."""
        try:
            if self._base is None:
                folder, names = self.url, [n for n in self._names if (self.url / n).is_file()]
            else:
                folder, names = self._saves / self._base, self._files_of(self._base)
            for name in names:
                (folder / name).download(self.local / name)
        except UnreadableError:
            if self._latest() == self._base:
                raise
            return False
        return self._base is not None or self._latest() is None

    def _latest(self) -> str | None:
        found = (name.partition("/") for name in self._saves.files())
        return max((save for save, _, name in found if name == _COMPLETE), default=None)

    def _files_of(self, save: str) -> list[str]:
        with opened(path := self._saves / save / _COMPLETE) as file:
            text = file.read()
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if (contents := json.loads(text))["version"] == VERSION:
                return [name for name in self._names if name in contents["files"]]
        raise CheckpointError(
            f"{path} is damaged, or a later hetero wrote it; upgrade hetero, or use another folder"
        )

    def _local_stamps(self) -> dict[str, tuple[int, int, int]]:
        found = {name: (self.local / name) for name in self._names}
        statuses = {name: path.stat() for name, path in found.items() if path.exists()}
        return {name: (s.st_ino, s.st_size, s.st_mtime_ns) for name, s in statuses.items()}

    def _check_is_latest(self) -> None:
        if self._latest() != self._base:
            raise ConflictError(
                f"{self.url} is in use by another training run, which has saved there since this "
                "one did; stop that one, or name another folder"
            )


@contextlib.contextmanager
def stored_folder(url: Url, names: Sequence[str]) -> Iterator[StoredFolder]:
    """An error about what the copy holds names the URL."""
    with scratch_folder("hetero-checkpoint-") as local:
        try:
            yield StoredFolder(url, local, names)
        except CheckpointError as error:
            raise error.reworded(str(error).replace(str(local), str(url))) from None
