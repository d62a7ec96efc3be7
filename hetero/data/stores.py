"""Files in object stores, by their URLs. pyarrow's file systems do the talking."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from hetero.errors import SpecError, UnreadableError
from hetero.scratch import scratch_folder

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.S)
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SETTINGS = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"),
    "AWS_EC2_METADATA_DISABLED",
)
_MOST_COPIED_BYTES = 5 * 10**9  # by S3 itself, in one request
_SECONDS_TO_CONNECT = 3
_SECONDS_OF_SILENCE = 10
_ATTEMPTS = 2


@dataclass(frozen=True)
class Url:
    """It has those members of `Path` that make sense for a key in a bucket."""

    scheme: str
    key: PurePosixPath  # from the bucket's name on
    store: Any = field(compare=False, repr=False)  # a pyarrow FileSystem
    listed: dict[str, tuple[int, int]] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, name: str) -> "Url":
        return replace(self, key=PurePosixPath(os.path.normpath(f"{self.key}/{name}")))

    @property
    def parent(self) -> "Url":
        return replace(self, key=self.key.parent)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    def is_file(self) -> bool:
        return self._info().is_file

    def is_dir(self) -> bool:
        return self._info().type.name == "Directory"

    def open(self) -> Any:
        """For reading at any place. Use it within `explaining`."""
        return self.store.open_input_file(str(self.key))

    def version(self) -> bytes:
        """It changes with the contents, which it does not read."""
        with self.explaining("read"), self.open() as file:
            tags = file.metadata()
            tag = tags.get("ETag") or tags.get("etag") or self.stamp()
            return repr((file.size(), tag)).encode()

    def stamp(self) -> tuple[int, int]:
        """Its size and its time of change, as of the listing of its folder if there was one."""
        if (known := self.listed.get(str(self.key))) is not None:
            return known
        info = self._info()
        return info.size or 0, info.mtime_ns or 0

    def files(self) -> list[str]:
        """All those below it, by their names within it."""
        from pyarrow.fs import FileSelector

        with self.explaining("listed"):
            found = self.store.get_file_info(FileSelector(str(self.key), True, recursive=True))
        files = {each.path: (each.size, each.mtime_ns or 0) for each in found if each.is_file}
        self.listed.update(files)
        return [path.removeprefix(f"{self.key}/") for path in files]

    def check_bucket(self) -> None:
        if not replace(self, key=PurePosixPath(self.key.parts[0])).is_dir():
            raise SpecError(f"{self}: there is no bucket '{self.key.parts[0]}'; create it first")

    def download(self, path: Path) -> None:
        from pyarrow.fs import copy_files

        if not self.is_file():
            raise UnreadableError(f"{self}: there is no file there; check the URL")
        with self.explaining("read"):
            copy_files(str(self.key), str(path), source_filesystem=self.store)

    def upload(self, path: Path) -> None:
        """A store shows an object only once its last part has arrived."""
        from pyarrow.fs import copy_files

        with self.explaining("written"):
            copy_files(str(path.absolute()), str(self.key), destination_filesystem=self.store)

    def copy_to(self, target: "Url") -> None:
        """Within one store, and whole or not at all."""
        if self.stamp()[0] <= _MOST_COPIED_BYTES:
            with target.explaining("written"):
                self.store.copy_file(str(self.key), str(target.key))
            return
        with scratch_folder("hetero-copy-") as folder:
            self.download(folder / self.name)
            target.upload(folder / self.name)

    def unlink(self, missing_ok: bool = True) -> None:
        if self.is_file():
            with self.explaining("deleted"):
                self.store.delete_file(str(self.key))

    @contextlib.contextmanager
    def explaining(self, done: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = " ".join(str(error).split())
            for secret in filter(None, map(os.environ.get, _SECRETS)):
                cause = cause.replace(secret, "…")
            raise UnreadableError(
                f"{self}: cannot be {done} ({cause:.400}); check the URL, the store's address, "
                "and your key and its rights"
            ) from None

    def _info(self) -> Any:
        with self.explaining("reached"):
            return self.store.get_file_info(str(self.key))


Location = Path | Url


def locate(given: "str | os.PathLike[str] | Url") -> Location:
    """A URL's store is set up by the usual variables. Nothing is contacted yet."""
    if isinstance(given, Url):
        return given
    if not (match := _URL.fullmatch(os.fspath(given))):
        return Path(given)
    scheme, key = match[1].lower(), PurePosixPath(match[2])
    if scheme == "file":
        return Path(key)
    if scheme not in ("s3", "gs", "gcs"):
        raise SpecError(
            f"{scheme}://… is not a store that hetero knows; use s3://, gs:// or a path"
        )
    if not key.parts or key.is_absolute() or not re.fullmatch(r"[\w.-]+", key.parts[0]):
        raise SpecError(
            f"{scheme}://… must go on with a bucket's name; give any key in the environment"
        )
    return Url(scheme, key, _s3(key.parts[0]) if scheme == "s3" else _gcs())


@contextlib.contextmanager
def opened(path: Location) -> Iterator[Any]:
    """For reading bytes."""
    if isinstance(path, Url):
        with path.explaining("read"), path.open() as file:
            yield file
    else:
        with path.open("rb") as file:
            yield file


def resolved(path: Location) -> PurePath:
    """In a form that tells whether one location lies in another."""
    return PurePath(path.scheme, path.key) if isinstance(path, Url) else path.resolve()


def files_below(folder: Location) -> list[str]:
    """By their names within it, in order. A folder that is not there has none."""
    if isinstance(folder, Url):
        return sorted(folder.files())
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def remove_folder(folder: Location) -> None:
    """As far as that can be done: it is for leftovers."""
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
        return
    with contextlib.suppress(OSError):
        folder.store.delete_dir(str(folder.key))


def store_variables() -> dict[str, str]:
    """What a process on another node needs to reach the same stores, with the same rights."""
    return {name: os.environ[name] for name in (*_SETTINGS, *_SECRETS) if name in os.environ}


def _s3(bucket: str) -> Any:
    from pyarrow import fs

    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not (endpoint or region):
        with Url("s3", PurePosixPath(bucket), None).explaining("reached"):
            region = fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(
        region=region or "us-east-1",
        endpoint_override=endpoint,
        connect_timeout=_SECONDS_TO_CONNECT,
        request_timeout=_SECONDS_OF_SILENCE,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=_ATTEMPTS),
    )


def _gcs() -> Any:
    from datetime import timedelta

    from pyarrow import fs

    return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=_SECONDS_OF_SILENCE))
