"""`hetero train` as a process of its own, and the files that it reads and writes."""

import contextlib
import csv
import json
import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests import forking
from tests.server import PATIENCE, ROOT, wait_until

FIXTURE = Path(__file__).parent / "version_1"
SECRET = "made-up-secret"


def keys_in(client, prefix=""):
    found = client.list_objects_v2(Bucket="bucket", Prefix=prefix)
    return [each["Key"] for each in found.get("Contents", [])]


def contents(client, key):
    return client.get_object(Bucket="bucket", Key=key)["Body"].read()


def history_of(folder):
    with (folder / "history.csv").open() as file:
        return list(csv.DictReader(file))


class Training:
    """It leads a process group, as a command in a shell does."""

    def __init__(self, *arguments, stderr=None, env=None, command="train"):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        self.process = forking.start_hetero(
            command,
            *arguments,
            cwd=ROOT,
            env=inherited | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr or self._log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        self.final_log = self.log
        self._log.close()

    @property
    def log(self):
        return self.final_log if self._log.closed else Path(self._log.name).read_text()

    def descendants(self):
        return forking.descendants(self.process.pid)

    def workers(self):
        found = []
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                if process.name().startswith(("ray::CpuActor", "ray::GpuActor")):
                    found.append(process)
        return found

    def await_steps(self, folder, count):
        """Until the history has so many rows."""
        history = folder / "history.csv"

        def has_got_there():
            assert self.process.poll() is None, self.log
            return history.exists() and history.read_text().count("\n") > count

        wait_until(has_got_there)

    def summary(self, status=0):
        """Waits for the end. All of stdout must be one JSON object."""
        stdout, _ = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == status, self.log
        assert "Traceback" not in self.log
        return json.loads(stdout)
