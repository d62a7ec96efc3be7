"""What the trials share: the server, a pipeline on it, its processes, and findings."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import httpx
import psutil

from tests.server import PATIENCE, Server

QUEUE_LENGTH = 32
SAFETENSORS = "application/x-safetensors"


@dataclass(frozen=True)
class Finding:
    what: str
    value: object
    target: str = ""
    met: bool = True


def none_of(what: str, count: int) -> Finding:
    return Finding(what, count, "0", count == 0)


@contextlib.contextmanager
def serving() -> Iterator[Server]:
    with (
        tempfile.TemporaryDirectory(prefix="hetero-faults-") as folder,
        Server("--state-dir", folder, "--max-queue", QUEUE_LENGTH) as server,
    ):
        yield server


@contextlib.contextmanager
def created(server: Server, spec: dict[str, Any]) -> Iterator[str]:
    """Gives the pipeline's path."""
    server.create(spec)
    path = f"/v1/pipelines/{spec['name']}"
    yield path
    server.http.delete(path).raise_for_status()


def connection_to(server: Server) -> httpx.Client:
    """It outwaits the server's deadline, so that a timeout here means a hang there."""
    return httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False, verify=False)


def workers_of(server: Server, path: str) -> dict[str, psutil.Process]:
    """Looked up among the server's descendants, so that no other process can be killed."""
    workers = server.http.get(path).raise_for_status().json()["workers"]
    descendants = {process.pid: process for process in server.descendants()}
    return {worker["name"]: descendants[worker["pid"]] for worker in workers}


def end_all(processes: Iterable[psutil.Process]) -> None:
    """psutil spares another process that has since been given the same id."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def linear(name: str, inputs: int, outputs: int, worker: str) -> dict[str, Any]:
    arguments = {"in_features": inputs, "out_features": outputs}
    return {"name": name, "type": "Linear", "args": arguments, "device": "cpu", "worker": worker}
