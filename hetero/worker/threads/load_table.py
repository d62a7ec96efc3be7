"""How busy this user's workers are, in every pipeline and program on the same cores. Linux only.

Each writes its load into a memory file of its own, and gives that file's place in the name of an
abstract socket, where the others find it. Nothing is left behind, however a worker ends.
"""

import contextlib
import os
import re
import socket
import struct
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hetero.worker.threads.cores import allowed_cores

_FORMAT = struct.Struct("dddd")
_NAME = "hetero-load-v2"
_SEARCH_SECONDS = 0.25  # between searches for workers that have come or gone


class Load(NamedTuple):
    busy: float  # the share of the time for which its compute thread is on a core
    threads: float  # if their number is fixed, else 0
    expires: float  # by `time.monotonic()`; after that the worker counts as idle
    team: float = 0  # workers with the same one, other than 0, never compute at once


class LoadTable:
    """Nothing guards a load as it is written: a torn one costs a moment's wrong thread count."""

    def __init__(self) -> None:
        """Raises `OSError` if the system does not let workers find each other."""
        cores = zlib.crc32(repr(sorted(allowed_cores())).encode())
        self._prefix = f"{_NAME}-{os.getuid()}-{cores:08x}"
        self._file = open(os.memfd_create(_NAME), "wb", buffering=0)  # noqa: SIM115
        self._own = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.publish(Load(0, 0, 0))
        self._socket = socket.socket(socket.AF_UNIX)  # it never listens
        self._socket.bind(f"\0{self._prefix}{self._own}")
        self._others: dict[str, BinaryIO] = {}
        self._next_search = 0.0
        if self._own not in self._search():
            raise OSError("/proc/net/unix does not list this process's sockets")

    def publish(self, load: Load) -> None:
        os.pwrite(self._file.fileno(), _FORMAT.pack(*load), 0)

    def close(self) -> None:
        self._follow(set())
        self._socket.close()
        self._file.close()

    def others(self, now: float) -> list[Load]:
        if now >= self._next_search:
            self._next_search = now + _SEARCH_SECONDS
            with contextlib.suppress(OSError):  # out of descriptors, so those known must do
                self._follow(self._search() - {self._own})
        rows = (os.pread(file.fileno(), _FORMAT.size, 0) for file in self._others.values())
        loads = (Load(*_FORMAT.unpack(row)) for row in rows if len(row) == _FORMAT.size)
        return [load for load in loads if load.expires > now]

    def _search(self) -> set[str]:
        sockets = Path("/proc/net/unix").read_text("latin-1")
        return set(re.findall(rf"@{self._prefix}(/proc/\d+/fd/\d+)$", sockets, re.MULTILINE))

    def _follow(self, paths: set[str]) -> None:
        for path in self._others.keys() - paths:
            self._others.pop(path).close()
        for path in paths - self._others.keys():
            with contextlib.suppress(OSError):  # it has ended, or is in another container
                if os.readlink(path).startswith(f"/memfd:{_NAME}"):  # anyone can bind such a name
                    self._others[path] = open(path, "rb", buffering=0)  # noqa: SIM115
