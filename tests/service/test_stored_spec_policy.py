"""A restart holds the specs that clients stored to the flags that are now in force."""

import json

import pytest

from tests.api.support import ALLOWED, assert_error, one_module
from tests.server import Server

pytestmark = pytest.mark.slow

BODY = {"inputs": {"x": [[-1, 2]]}}


def foreign(name):
    return one_module(f"{ALLOWED}:make_relu", name=name)


def test_removing_a_flag_stops_the_clients_pipelines_and_not_the_operators(tmp_path):
    flags = "--in-process", "--state-dir", tmp_path / "state"
    files = [tmp_path / f"{name}.json" for name in ("operators", "replaced")]
    files[0].write_text(json.dumps(foreign("operators")))
    files[1].write_text(json.dumps(one_module("ReLU", name="replaced")))
    with Server(*files, *flags, "--allow-import", ALLOWED) as server:
        server.create(foreign("created"))
        server.create(one_module("ReLU", name="plain"))
        server.http.put("/v1/pipelines/replaced", json=foreign("replaced")).raise_for_status()

    with Server(*flags) as server:
        for name in ("operators", "plain"):
            assert server.http.post(f"/v1/pipelines/{name}/run", json=BODY).status_code == 200
        for name in ("created", "replaced"):
            response = server.http.post(f"/v1/pipelines/{name}/run", json=BODY)
            assert_error(response, 503, "--allow-import")

    with Server(*flags, "--allow-import", ALLOWED) as server:
        for name in ("created", "replaced"):
            response = server.http.post(f"/v1/pipelines/{name}/run", json=BODY)
            assert response.json() == {"outputs": {"y": [[0, 2]]}}
