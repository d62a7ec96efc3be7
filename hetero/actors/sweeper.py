"""Ends Ray's runtime environment agent when the owner of an embedded Ray is killed.

The rest of Ray dies with its owner. The agent would spend a minute trying to report that.
This file is also the program that waits for the owner's death, so it imports nothing of hetero.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def sweeping_after(raylet_pid: int) -> Iterator[None]:
    """The raylet's present children are killed when this ends, or when this process does."""
    pids = [str(child.pid) for child in psutil.Process(raylet_pid).children()]
    # A session of its own spares it a signal to the owner's whole group.
    command = [sys.executable, "-P", __file__, *pids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as sweeper:
        try:
            yield
        finally:
            # Closing the pipe would go unnoticed while a forked child holds a copy of it.
            sweeper.communicate(b"\n")


def _sweep(pids: list[str]) -> None:
    processes = []  # psutil tells each from a later process with the same id
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.readline()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _sweep(sys.argv[1:])
