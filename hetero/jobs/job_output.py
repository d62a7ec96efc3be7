"""Where a job's rows end up: a file or a folder of parts, on a disk or in a store."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from hetero.data.results.parquet import PART, Chunks, write_parts
from hetero.data.results.rows import write_rows
from hetero.data.stores import Location, Url
from hetero.data.writing import check_writable, replacing
from hetero.errors import SpecError, explaining_os_errors

_OWN_PART = re.compile(r"part-\d{6}\.parquet")
_COPIES_AT_ONCE = 16


class JobOutput:
    """It appears whole or not at all. `work_folder` is on a disk, and outlives a killed job."""

    def __init__(self, location: Location, in_parts: bool = False) -> None:
        self.location = location
        self.in_parts = in_parts
        self.suffix = ".parquet" if in_parts else location.suffix.lower()
        self.errors_file = location.parent / f"{location.name}.errors.jsonl"
        if isinstance(location, Url):
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            name = hashlib.sha256(str(location).encode()).hexdigest()[:32]
            self.work_folder = cache / "hetero" / "jobs" / name
        else:
            folder, name = os.path.split(os.path.realpath(location))
            self.work_folder = Path(folder, f".{name}.job")

    def __str__(self) -> str:
        return f"{self.location}{'/' * self.in_parts}"

    def files(self) -> list[Location]:
        """Those that it would replace."""
        location = self.location
        if not self.in_parts:
            return [location]
        if isinstance(location, Url):
            return [location / name for name in location.files()]
        return list(location.iterdir()) if os.path.isdir(location) else []

    def to_check(self, skips_bad_rows: bool) -> list[Location]:
        """What it would write or remove. An unfinished job may go on to where it was let begin."""
        if os.path.exists(self.work_folder):
            return [file for file in self.files() if file.is_file()]
        has_errors = skips_bad_rows or self.errors_file.is_file()
        return (self.files() or [self.location / PART.format(0)]) + [self.errors_file] * has_errors

    def check(self) -> None:
        """Refuse before the work whatever is sure to keep its result from being written."""
        location = self.location
        if isinstance(location, Url):
            location.check_bucket()
        elif self.in_parts and os.path.isdir(location):
            check_writable(self.work_folder.with_suffix(".trial"), in_place=False)
        else:
            check_writable(location, in_place=False)
            if location.exists() and (self.in_parts or not location.is_file()):
                kind = "a folder" if self.in_parts else "a regular file"
                raise SpecError(f"{self}: a job writes its output whole, so it needs {kind}")
        for file in self.files() if self.in_parts else ():
            name = str(file).removeprefix(f"{location}/") if isinstance(file, Url) else file.name
            if not _OWN_PART.fullmatch(name):
                raise SpecError(
                    f"{self}: a job replaces the whole folder, which holds {name!r:.60}; "
                    "name a new or an empty one"
                )

    def publish(self, chunks: Chunks, errors: Iterable[bytes] | None) -> None:
        """The output comes last, so that its presence means that all is there."""
        with explaining_os_errors(f"write {self}"):
            self._publish_errors(errors)
            if self.in_parts and isinstance(self.location, Path):
                self._replace_folder(self.location.resolve(), partial(write_parts, chunks=chunks))
                return
            # A store can show only one object at once, so there the folder has one part.
            target = self.location / PART.format(0) if self.in_parts else self.location
            with self._replacing(target) as file:
                write_rows(self.suffix, file, chunks)
            for older in set(self.files()) - {target} if self.in_parts else ():
                older.unlink()

    def publish_written(self, parts: Sequence[Any], errors: Iterable[bytes] | None) -> None:
        """Of parts that wait on the same disk, or in the same store."""

        def move_to(folder: Path) -> None:
            for number, part in enumerate(parts):
                part.rename(folder / PART.format(number))

        with explaining_os_errors(f"write {self}"):
            self._publish_errors(errors)
            if isinstance(self.location, Path):
                self._replace_folder(self.location.resolve(), move_to)
                return
            # A store cannot rename a folder. The first part goes first and comes last.
            self.check()
            for older in sorted(self.files(), key=str):
                older.unlink()
            targets = [self.location / PART.format(number) for number in range(len(parts))]
            with ThreadPoolExecutor(_COPIES_AT_ONCE) as threads:
                list(threads.map(Url.copy_to, parts[1:], targets[1:]))
            parts[0].copy_to(targets[0])

    def _publish_errors(self, errors: Iterable[bytes] | None) -> None:
        if errors is None:
            self.errors_file.unlink(missing_ok=True)
        else:
            with self._replacing(self.errors_file) as file:
                file.writelines(errors)

    def _replacing(self, target: Location) -> AbstractContextManager[BinaryIO]:
        real = target if isinstance(target, Url) else target.resolve()
        return replacing(real, self.work_folder / "draft")

    def _replace_folder(self, folder: Path, fill: Callable[[Path], None]) -> None:
        draft, older = self.work_folder / "parts", self.work_folder / "older parts"
        for leftover in (draft, older):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir()
        fill(draft)
        self.check()  # since a file may have been put there meanwhile
        if folder.exists():
            shutil.copymode(folder, draft)
            folder.rename(older)
        draft.rename(folder)
