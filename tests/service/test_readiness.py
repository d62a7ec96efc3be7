"""Every way of asking a server whether it is ready gives the same, true answer."""

import contextlib

import psutil
import pytest

from tests.api.support import ALLOWED, assert_error, one_module
from tests.server import Server, wait_until

pytestmark = pytest.mark.slow

RUN, BODY = "/v1/pipelines/one/run", {"inputs": {"x": [[-1, 2]]}}


@pytest.fixture(scope="module")
def server():
    with Server("--allow-import", ALLOWED) as server:
        yield server


@pytest.fixture
def hold(tmp_path):
    """While this file exists, the pipeline's worker cannot finish starting."""
    return tmp_path / "hold"


@pytest.fixture
def worker(server, hold):
    spec = one_module(f"{ALLOWED}:HeldAtStart", {"marker": str(hold)})
    spec["modules"][0]["worker"] = "lone"
    yield psutil.Process(server.create(spec)["workers"][0]["pid"])
    assert server.http.delete("/v1/pipelines/one").status_code == 204


def head_of(server):
    return next(process for process in server.descendants() if process.name() == "gcs_server")


@contextlib.contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def wait_for_readyz(server, status):
    wait_until(lambda: server.http.get("/readyz").status_code == status, 40)


def assert_recovering(server, cause):
    wait_for_readyz(server, 503)
    assert server.http.get("/readyz?any=true").status_code == 503  # it is the only one
    description = server.http.get("/v1/pipelines/one").json()
    assert description["state"] == "recovering"
    assert cause in description["failure"]
    for path in ("/v2/health/ready", "/v2/models/one/ready"):
        assert server.http.get(path).status_code == 400
    assert 'hetero_pipeline_ready{pipeline="one"} 0.0' in server.http.get("/metrics").text
    assert cause.replace("'", "&#39;") in server.http.get("/").text
    assert server.http.get("/healthz").status_code == 200


def assert_ready_again(server):
    wait_for_readyz(server, 200)
    description = server.http.get("/v1/pipelines/one").json()
    assert (description["state"], description["failure"]) == ("ready", None)
    assert server.http.post(RUN, json=BODY).json() == {"outputs": {"y": [[0, 2]]}}


def test_a_lost_worker_is_named_until_it_is_replaced(server, worker, hold):
    hold.touch()
    worker.kill()
    assert_recovering(server, "worker 'lone' died")
    hold.unlink()
    assert_ready_again(server)


def test_a_frozen_worker_is_named_before_its_deadline(server, worker):
    with frozen(worker):
        assert_recovering(server, "worker 'lone' does not answer")
    assert_ready_again(server)
    assert worker.is_running()


def test_a_frozen_head_shows_until_it_answers_and_the_workers_go_on(server, worker):
    with frozen(head_of(server)):
        assert_recovering(server, "Ray's head")
        assert server.http.post(RUN, json=BODY).status_code == 200
        assert_error(server.http.delete("/v1/pipelines/one"), 503, "Ray's head")
    assert_ready_again(server)


def test_a_dead_head_shows_with_no_pipeline_and_nothing_waits_for_it():
    with Server() as server:
        head_of(server).kill()
        wait_for_readyz(server, 503)
        assert_error(server.http.get("/readyz"), 503, "Ray's head")
        assert server.http.get("/v2/health/ready").status_code == 400
        assert "does not answer" in server.http.get("/").text
        for path in ("/v1/plan", "/v1/pipelines"):
            assert_error(server.http.post(path, json=one_module("ReLU")), 503, "Ray's head")
        server.kill()
