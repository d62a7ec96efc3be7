"""Starting quiet Ray processes and commands for the tests of this folder."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import forking
from tests.server import PATIENCE, ROOT, is_running

DIGITS = ROOT / "examples/digits.yaml"
DIGITS_DATA = ROOT / "examples/digits.csv"


def own_environment(**variables):
    """This process's, less what a Ray that is live in it has set."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "HETERO_"))}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return inherited | {"PATH": path} | {name: str(value) for name, value in variables.items()}


def run(*command, env, cwd=ROOT):
    return subprocess.run(
        list(map(str, command)), env=env, cwd=cwd, capture_output=True, text=True, timeout=280
    )


@contextlib.contextmanager
def running(*command, **options):
    """A process that is asked to end afterwards, and leaves no descendant even if it fails to."""
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            family = []
            if process.poll() is None:
                family = forking.descendants(process.pid)
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(PATIENCE)
                process.kill()
            for member in filter(is_running, family):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def unsharing(*flags):
    """The start of a command that runs in namespaces of its own."""
    try:
        subprocess.run(["unshare", *flags, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs `unshare`, and the right to make namespaces")
    return ["unshare", *flags]
