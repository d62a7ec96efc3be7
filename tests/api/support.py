import json
from contextlib import contextmanager

from starlette.testclient import TestClient

from hetero.api.app import create_app
from hetero.service.service import Service
from hetero.service.settings import Settings
from tests.server import wait_until

ALLOWED = "tests.api.allowed"


def one_module(type_name, args=None, *, name="one", shape=(-1, -1), **fields):
    return {
        "name": name,
        "inputs": {"x": {"dtype": "float32", "shape": list(shape)}},
        "modules": [{"name": "y", "type": type_name, "args": args or {}}],
        **fields,
    }


def without_cluster(**settings):
    """The real app in this process. It can plan and refuse, and it starts no Ray."""
    app = create_app(Service(Settings(**settings)))
    return TestClient(app, base_url="http://127.0.0.1:8000")


def assert_error(response, status, *words, field=None):
    assert response.status_code == status, response.text
    body = response.json()
    assert {"error", "code"} <= body.keys() <= {"error", "code", "field"}
    assert "\n" not in body["error"]
    for word in words:
        assert word in body["error"]
    if field:
        assert body["field"] == field


class GateControl:
    """The test's side of `allowed.Gate`."""

    def __init__(self, folder, seconds=0):
        self.folder = folder
        args = {"folder": str(folder), "seconds": seconds}
        self.module = {"name": "y", "type": f"{ALLOWED}:Gate", "args": args}
        self.forget()

    def forget(self):
        (self.folder / "batches").write_text("")

    def batches(self):
        """The first column of each batch that has reached the module."""
        return [json.loads(line) for line in (self.folder / "batches").read_text().splitlines()]

    def wait_for_batch(self):
        wait_until(self.batches)

    @contextmanager
    def closed(self):
        self.forget()
        (self.folder / "closed").touch()
        try:
            yield
        finally:
            (self.folder / "closed").unlink()
