"""A restart holds the specs that clients stored to the flags that are now in force."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.api.support import ALLOWED, assert_error, one_module
from tests.server import Server

pytestmark = pytest.mark.slow

BODY = {"inputs": {"x": [[-1, 2]]}}


def foreign(name):
    return one_module(f"{ALLOWED}:make_relu", name=name)


def test_removing_a_flag_stops_the_clients_pipelines_and_not_the_operators(tmp_path):
    allowing = "--allow-import", ALLOWED, "--allow-folder", tmp_path
    save_file({"y.weight": torch.eye(2), "y.bias": torch.tensor([1.0, 0.0])}, tmp_path / "weights")
    linear = {"in_features": 2, "out_features": 2}
    flags = "--in-process", "--state-dir", tmp_path / "state"
    files = [tmp_path / f"{name}.json" for name in ("operators", "replaced")]
    files[0].write_text(json.dumps(foreign("operators")))
    files[1].write_text(json.dumps(one_module("ReLU", name="replaced")))
    with Server(*files, *flags, *allowing) as server:
        server.create(one_module("Linear", linear, name="loaded", weights="weights"))
        server.create(foreign("created"))
        server.create(one_module("ReLU", name="plain"))
        server.http.put("/v1/pipelines/replaced", json=foreign("replaced")).raise_for_status()

    with Server(*flags) as server:
        for name in ("operators", "plain"):
            assert server.http.post(f"/v1/pipelines/{name}/run", json=BODY).status_code == 200
        for name in ("created", "replaced"):
            response = server.http.post(f"/v1/pipelines/{name}/run", json=BODY)
            assert_error(response, 503, "--allow-import")
        assert_error(server.http.get("/v1/pipelines/loaded/weights"), 503, "--allow-folder")

    with pytest.raises(AssertionError, match="stored as 'replaced' is no longer allowed"):
        Server(*files, *flags).__enter__()

    with Server(*files, *flags, *allowing) as server:
        for name in ("created", "replaced", "loaded"):
            response = server.http.post(f"/v1/pipelines/{name}/run", json=BODY)
            assert response.json() == {"outputs": {"y": [[0, 2]]}}


def test_what_the_operator_adds_to_a_clients_edit_needs_no_flag(tmp_path):
    file = tmp_path / "one.json"
    flags = "--in-process", "--state-dir", tmp_path / "state"
    file.write_text(json.dumps(one_module("ReLU")))
    with Server(file, *flags) as server:
        edited = one_module("ReLU", batching={"max_size": 4})
        server.http.put("/v1/pipelines/one", json=edited).raise_for_status()
    file.write_text(json.dumps(foreign("one")))
    for files in ([file], [file], []):
        with Server(*files, *flags) as server:
            assert server.http.get("/v1/pipelines/one").json()["spec"]["batching"]["max_size"] == 4
            assert server.http.post("/v1/pipelines/one/run", json=BODY).status_code == 200


def test_a_function_is_described_stored_and_checked_again(tmp_path):
    module = {"name": "y", "function": f"{ALLOWED}:shifted", "args": {"by": 1}}
    flags = "--in-process", "--state-dir", tmp_path / "state"
    with Server(*flags, "--allow-import", ALLOWED) as server:
        server.create(one_module("", modules=[module], batching={"max_size": 4}))
        described = server.http.get("/v1/pipelines/one").json()["spec"]
        described["modules"][0]["args"]["by"] = 2
        server.http.put("/v1/pipelines/one", json=described).raise_for_status()
    with Server(*flags) as server:
        assert_error(server.http.post("/v1/pipelines/one/run", json=BODY), 503, "--allow-import")
    with Server(*flags, "--allow-import", ALLOWED) as server:
        response = server.http.post("/v1/pipelines/one/run", json=BODY)
        assert response.json() == {"outputs": {"y": [[1, 4]]}}
