"""A real `hetero serve` process on a free loopback port, for tests and benchmarks."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from tests import forking

ROOT = Path(__file__).parent.parent
PATIENCE = 180


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.05)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    """`with Server("examples/digits.yaml", "--allow-import", "tests") as server: server.http…`

    `start()` after `stop()` or `kill()` serves again on the same port.
    """

    def __init__(self, *arguments, env=None, token=None, tls=None):
        self.arguments = [str(argument) for argument in arguments]
        self.env = {**(env or {}), **({"HETERO_TOKEN": token} if token else {})}
        self.port = free_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=PATIENCE,
            trust_env=False,
            verify=tls or False,
        )
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop()
        self.http.close()
        self._log.close()

    @property
    def log(self):
        """All that the server has written to stdout and stderr."""
        return Path(self._log.name).read_text(errors="replace")

    def launch(self):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("HETERO_") and name != "RAY_ADDRESS"
        }
        self.process = forking.start_hetero(
            *("serve", "--port", self.port, *self.arguments),
            cwd=ROOT,
            env=inherited | self.env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        return self

    def start(self):
        self.launch()
        wait_until(self._has_started)
        return self

    def create(self, spec):
        response = self.http.post("/v1/pipelines", json=spec)
        assert response.status_code == 201, response.text
        return response.json()

    def descendants(self):
        return forking.descendants(self.process.pid)

    def stop(self, signal_number=signal.SIGTERM):
        """Signal the server and return its exit status."""
        if self.process.poll() is None:
            self.process.send_signal(signal_number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(PATIENCE)
            self.process.kill()
        return self.process.wait()

    def kill(self):
        return self.stop(signal.SIGKILL)

    def _has_started(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        try:
            return self.http.get("/healthz").is_success
        except httpx.TransportError:
            return False
