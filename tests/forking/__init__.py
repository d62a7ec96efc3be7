"""The tests' Ray workers and `hetero` commands are forks of a process that has imported torch.

Imports are nine tenths of what a start costs. So Ray or a test starts Python as ever, but that
process, the *stand-in*, goes no further than `site/sitecustomize.py`. It has `server.py` fork a
*twin*, which takes its arguments, variables, folder, limits and streams, and imports Ray and hetero
for itself. The stand-in passes signals on and ends as its twin does; if killed, so is the twin.

Workers are forked unless the environment has `FRESH`, and commands only if it has `COMMANDS`.
A test of what a process imports, or of how a family of processes ends, starts it fresh.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
FOLDER = "TESTS_FORK_SERVER"
FRESH = {"TESTS_FORK": "nothing"}
COMMANDS = {"TESTS_FORK": "commands"}


def is_serving(environment=os.environ):
    return FOLDER in environment and not FRESH.items() <= environment.items()


@contextlib.contextmanager
def serving():
    """For all that this process starts from now on."""
    with tempfile.TemporaryDirectory(prefix="forks-", dir="/tmp") as folder:
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(HERE / "site")])
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/socket")
            listener.listen(64)
            os.environ.update({FOLDER: folder, "PYTHONPATH": os.pathsep.join(paths)})
            server = subprocess.Popen(
                [sys.executable, "-P", HERE / "server.py", str(listener.fileno())],
                stdin=subprocess.PIPE,  # it ends when this closes
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        try:
            yield
        finally:
            del os.environ[FOLDER]
            server.communicate(b"\n")


def twin_of(pid):
    """None for a process that asked for no fork, and the process itself if it was refused one."""
    with contextlib.suppress(KeyError, FileNotFoundError, psutil.NoSuchProcess):
        return psutil.Process(int(Path(os.environ[FOLDER], str(pid)).readlink().name))


def descendants(pid):
    """With the twins, and theirs."""
    found = psutil.Process(pid).children(recursive=True)
    for twin in {twin_of(each.pid) for each in found} - {None, *found}:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [twin, *descendants(twin.pid)]
    return found


class Forked:
    """A `Popen` whose pid and signals are the twin's. The twin leads a process group."""

    def __init__(self, stand_in, twin):
        self._stand_in, self._twin = stand_in, twin
        self.pid = twin.pid

    def __getattr__(self, name):
        return getattr(self._stand_in, name)

    def send_signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._twin.send_signal(number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def start_hetero(*arguments, env, **options):
    """`Popen` of `python -m hetero`."""
    command = [sys.executable, "-m", "hetero", *map(str, arguments)]
    if not is_serving(env):
        return subprocess.Popen(command, env=env, **options)
    process = subprocess.Popen(command, env=env | COMMANDS, **options)
    give_up = time.monotonic() + 180
    while (twin := twin_of(process.pid)) is None and process.poll() is None:
        assert time.monotonic() < give_up, "the fork server does not answer"
        time.sleep(0.005)
    return process if twin is None else Forked(process, twin)
