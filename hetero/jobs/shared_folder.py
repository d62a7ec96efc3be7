"""Where the pipelines of one job keep their finished rows: beside the output, on a disk or a store.

`job.json` says what the rows were computed from. A file of rows is written once, whole, under a
name of its own. So no lock is needed between nodes, and a pipeline that was given up for lost
but still runs can at worst write a row a second time, which reading leaves out.
"""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from hetero.data.stores import Location, Url, files_below, opened, remove_folder
from hetero.data.writing import write_atomically
from hetero.errors import CheckpointError, ConflictError, SpecError, explaining_os_errors, summarize
from hetero.jobs.job_output import JobOutput
from hetero.jobs.row_store import Stored, batch_from, bytes_of_batch

FORMAT_VERSION = 1
_MANIFEST = "job.json"
_NUMBER = np.dtype("<i8")


class _Manifest(msgspec.Struct):
    version: int = FORMAT_VERSION
    owner: str = ""  # the latest command to open the folder
    rows: str = ""  # the folder of the rows that these facts describe
    most_shares: int = 0
    facts: dict[str, str] = {}


def folder_for(output: JobOutput) -> Location | None:
    """None for a whole bucket, which has nothing beside it."""
    location = output.location
    if isinstance(location, Path):
        return output.work_folder / "shared"
    return location.parent / f".{location.name}.job" if len(location.key.parts) > 1 else None


def has_shared_rows(output: JobOutput) -> bool:
    folder = folder_for(output) if output.in_parts else None
    return folder is not None and (folder / _MANIFEST).is_file()


def owner_of(folder: Location) -> str | None:
    return _read_manifest(folder).owner if (folder / _MANIFEST).is_file() else None


class SharedFolder:
    """As the command sees it. A store has no locks, so there a later command takes it over."""

    def __init__(self, output: JobOutput, restarts: bool, most_shares: int) -> None:
        """`most_shares` counts only if there are no rows yet."""
        if (path := folder_for(output)) is None:
            raise SpecError(f"{output}: --parallel keeps its work beside the output; name a folder")
        self.path = path
        self.owner = uuid.uuid4().hex
        self.stored = 0  # rows, once they have been counted
        goes_on = has_shared_rows(output) and not restarts
        self._manifest = _read_manifest(path) if goes_on else _Manifest()
        self._manifest.owner = self.owner
        if not (goes_on and self.has_rows()):
            self._manifest.most_shares = most_shares
            self._begin()
        self._write()
        remove_folder(self.parts.parent)
        make_folder(self.parts, parents=True)

    @property
    def parts(self) -> Location:
        """Where the output's parts wait."""
        return self.path / "parts" / self.owner

    @property
    def rows(self) -> Location:
        return self.path / "rows" / self._manifest.rows

    @property
    def most_shares(self) -> int:
        return self._manifest.most_shares

    @property
    def facts(self) -> dict[str, str]:
        return dict(self._manifest.facts)

    def note(self, facts: Mapping[str, str]) -> None:
        if not facts.items() <= self._manifest.facts.items():
            self.check_is_own()
            self._manifest.facts.update(facts)
            self._write()

    def clear(self, with_rows: bool) -> None:
        if with_rows:
            self.check_is_own()
            self._begin()
            self._write()

    def count(self) -> int:
        return self.stored

    def has_rows(self) -> bool:
        return any(name.endswith(".rows") for name in files_below(self.rows))

    def check_is_own(self) -> None:
        if owner_of(self.path) != self.owner:
            raise ConflictError(
                f"{self.path} was taken over by another job with the same output; let that one "
                "finish, or name another output"
            )

    def remove(self) -> None:
        if owner_of(self.path) == self.owner:
            (self.path / _MANIFEST).unlink()
            remove_folder(self.path)

    def _begin(self) -> None:
        remove_folder(self.path / "rows")
        self._manifest.rows, self._manifest.facts, self.stored = uuid.uuid4().hex, {}, 0
        make_folder(self.rows, parents=True)

    def _write(self) -> None:
        write_atomically(self.path / _MANIFEST, msgspec.json.encode(self._manifest))


class SharedRows:
    """The finished rows of one share, numbered from its first.

    A file has their count, their numbers, and a MessagePack list of their batches as Arrow streams.
    """

    def __init__(self, rows: Location, share: int) -> None:
        self._folder = rows / str(share)

    def add(self, batches: Sequence[Stored]) -> None:
        if batches:
            numbers = np.concatenate([batch.numbers for batch in batches])
            head = np.append(len(numbers), numbers).astype(_NUMBER).tobytes()
            body = msgspec.msgpack.encode([bytes_of_batch(batch.outputs) for batch in batches])
            make_folder(self._folder)
            write_atomically(self._folder / f"{uuid.uuid4().hex}.rows", head + body)

    def count(self) -> int:
        found = [numbers for numbers, _ in self._files(with_outputs=False)]
        return len(np.unique(np.concatenate(found))) if found else 0

    def read(self) -> Iterator[Stored]:
        """A row may come more than once."""
        for numbers, batches in self._files(with_outputs=True):
            ends = np.cumsum([len(batch) for batch in batches])
            yield from map(Stored, np.split(numbers, ends[:-1]), batches)

    def _files(self, with_outputs: bool) -> Iterator[tuple[np.ndarray, list[pa.RecordBatch]]]:
        for name in files_below(self._folder):
            if not name.endswith(".rows"):
                continue
            with explaining_os_errors(f"read {self._folder}"), opened(self._folder / name) as file:
                try:
                    (count,) = np.frombuffer(file.read(_NUMBER.itemsize), _NUMBER).tolist()
                    numbers = np.frombuffer(file.read(count * _NUMBER.itemsize), _NUMBER, count)
                    streams = msgspec.msgpack.decode(file.read()) if with_outputs else []
                    batches = list(map(batch_from, streams))
                except (ValueError, OverflowError, MemoryError, msgspec.MsgspecError) as error:
                    raise _damaged(self._folder / name, error) from None
            yield numbers, batches


def make_folder(folder: Location, parents: bool = False) -> None:
    """Pipelines make no parents, so that a late one cannot bring a finished job's folder back."""
    if not isinstance(folder, Url):
        with explaining_os_errors(f"make the folder {folder}"):
            folder.mkdir(parents=parents, exist_ok=True)


def _read_manifest(folder: Location) -> _Manifest:
    path = folder / _MANIFEST
    with explaining_os_errors(f"read {path}"), opened(path) as file:
        text = file.read()
    try:
        if (version := (fields := json.loads(text))["version"]) == FORMAT_VERSION:
            return msgspec.convert(fields, _Manifest)
    except (ValueError, TypeError, KeyError, msgspec.MsgspecError) as error:
        raise _damaged(path, error) from None
    raise CheckpointError(
        f"{path} has format version {version}, and this hetero reads {FORMAT_VERSION}; upgrade "
        "hetero, or pass --restart to start again"
    )


def _damaged(path: Location, error: Exception) -> CheckpointError:
    return CheckpointError(f"{path} is damaged ({summarize(error)}); pass --restart to start again")
