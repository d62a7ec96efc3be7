"""Starts a contender under the common settings, and ends everything that it started."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from hetero.actors.allocator import ALLOCATOR_ENVIRONMENT

COMMON_SETTINGS = {
    # hetero's workers tune their allocator, so every process of every contender gets the same.
    **ALLOCATOR_ENVIRONMENT,
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "PYTHONPATH": str(Path(__file__).resolve().parents[1]),
    # Ray reads this on import, which a peer does before hetero's start-up can set it.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
ALL_CORES = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
"""For real models, which every contender may compute on all the cores."""
WORKER_CPUS = 0.25
"""What each worker or deployment asks of Ray: little enough that all fit on two cores."""


@contextmanager
def contender_process(
    module: str,
    arguments: Sequence[object],
    *,
    time_limit: float,
    settings: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `python -m module`. It is killed at the end, as some peers hang in their teardown."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name != "RAY_ADDRESS" and not name.startswith("HETERO_")
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log = Path(folder, "log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                env={**inherited, **COMMON_SETTINGS, "TMPDIR": folder, **(settings or {})},
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        watchdog = threading.Timer(time_limit, _kill_family, [process])
        watchdog.start()
        try:
            yield process
        except Exception:
            print(log.read_text(errors="replace")[-4000:], file=sys.stderr)
            raise
        finally:
            watchdog.cancel()
            _kill_family(process)
            process.wait()


def _kill_family(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    parent = psutil.Process(process.pid)
    for member in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


@contextmanager
def suspended(parent: psutil.Process) -> Iterator[None]:
    """With all its descendants, so that they take no core from another contender."""
    with ExitStack() as stack:
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                stack.callback(_resume, process)
        yield


def _resume(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.resume()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_to_be_ended() -> None:
    """In a contender: stay until the benchmark kills this process, or dies itself."""
    sys.stdin.read()


def hand_in(result_file: Path, result: object) -> None:
    """In a contender: give `result_of` its result."""
    draft = result_file.with_suffix(".draft")
    draft.write_text(json.dumps(result))
    draft.rename(result_file)
    wait_to_be_ended()


def result_of(
    module: str,
    arguments: Sequence[object],
    *,
    time_limit: float,
    settings: Mapping[str, str] | None = None,
) -> Any:
    """Run a module that takes a file name first and calls `hand_in` with it."""
    with tempfile.TemporaryDirectory() as folder:
        result_file = Path(folder, "result.json")
        with contender_process(
            module, [result_file, *arguments], time_limit=time_limit, settings=settings
        ) as process:
            wait_until(result_file.exists, process)
        return json.loads(result_file.read_text())


def wait_until(condition: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        if process.poll() is not None:
            raise RuntimeError(f"{process.args!r} failed or ran out of time")
        time.sleep(0.2)
