import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import safetensors.torch
import torch
import yaml

from hetero.errors import ConflictError, InputError
from tests.api.support import ALLOWED, assert_error, one_module
from tests.server import is_running, wait_until

X = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
LEARNER = {
    "name": "learner",
    "inputs": {"x": {"shape": [-1, 2]}},
    "modules": [
        {"name": "y", "type": "Linear", "args": {"in_features": 2, "out_features": 2}},
        {"name": "error", "type": "MSELoss", "inputs": ["y", "x"]},
    ],
    "outputs": ["y"],
    "loss": {"error": 1.0},
    "optimizer": {"type": "SGD", "args": {"lr": 0.01}},
}


@pytest.fixture(scope="module")
def learner(rest_server):
    yield rest_server.create(LEARNER)["name"]
    rest_server.http.delete("/v1/pipelines/learner")


@contextmanager
def under_load(client, name, x):
    """Yields the set of distinct answers so far. A failed request fails the test."""
    answers, stop = set(), threading.Event()

    def keep_asking():
        while not stop.wait(0.005):
            answers.add(tuple(client.run(name, x=x)["y"].flatten().tolist()))

    with ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            wait_until(lambda: answers or askers[0].done())
            yield answers
        finally:
            stop.set()
            for asker in askers:
                asker.result()


def test_create_replace_under_load_and_delete(http, client, tmp_path):
    created = http.post("/v1/pipelines", content=yaml.dump(one_module("Scale", {"factor": 2})))
    assert created.status_code == 201
    assert created.json() == http.get(created.headers["Location"]).json()
    assert (created.json()["state"], created.json()["step"]) == ("ready", 0)
    assert "one" in [description["name"] for description in client.pipelines()]
    assert_error(http.post("/v1/pipelines", json=one_module("ReLU")), 409, "PUT")
    first_worker = psutil.Process(created.json()["workers"][0]["pid"])

    with under_load(client, "one", torch.ones(1, 1)) as answers:
        broken = one_module(f"{ALLOWED}:FailsInWorker", {"marker": str(tmp_path)})
        assert_error(http.put("/v1/pipelines/one", json=broken), 422, "the marker is there")
        assert answers == {(2,)}
        replaced = client.replace("one", one_module("Scale", {"factor": 3}))
        wait_until(lambda: (3,) in answers)
    assert answers == {(2,), (3,)}
    wait_until(lambda: not is_running(first_worker))

    second_worker = psutil.Process(replaced["workers"][0]["pid"])
    client.delete("one")
    wait_until(lambda: not is_running(second_worker))
    assert_error(http.get("/v1/pipelines/one"), 404)
    assert_error(http.delete("/v1/pipelines/one"), 404)


def test_put_needs_an_existing_pipeline_of_the_same_name(http):
    assert_error(http.put("/v1/pipelines/one", json=one_module("ReLU")), 404)
    assert_error(http.put("/v1/pipelines/digits", json=one_module("ReLU")), 422, field="name")


def test_a_spec_that_cannot_be_placed_leaves_nothing(http):
    spec = one_module("ReLU", workers={"cpu": {"cpus": 4096}})
    assert_error(http.post("/v1/pipelines", json=spec), 409, "4096")
    assert_error(http.get("/v1/pipelines/one"), 404)


def test_weights_come_from_an_allowed_folder_and_a_huge_result_is_refused(
    http, client, allowed_folder
):
    safetensors.torch.save_file({"y.weight": torch.full([1], 0.5)}, allowed_folder / "half.st")
    spec = one_module("PReLU", weights="half.st", outputs=["y", "tiled"])
    spec["modules"].append({"name": "tiled", "type": "Repeat", "args": {"repeats": [1000, 1]}})
    client.create(spec)
    assert client.run("one", x=[[-4.0]])["y"].item() == -2
    response = http.post("/v1/pipelines/one/run", json={"inputs": {"x": [[0] * 600] * 600}})
    assert_error(response, 413, "1,440,000,000", "HETERO_MAX_RESULT_BYTES")
    client.delete("one")


def test_training_matches_plain_pytorch(http, client, learner):
    plain = torch.nn.ModuleDict({"y": torch.nn.Linear(2, 2)})
    plain.load_state_dict(client.state_dict(learner))
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
    first = client.describe(learner)["step"]
    as_json = {"inputs": {"x": X.tolist()}, "micro_batches": 2}
    results = [
        client.train(learner, {"x": X}),
        client.train(learner, {"x": X}, micro_batches=3),
        http.post("/v1/pipelines/learner/train", json=as_json).json(),
    ]
    for step, result in enumerate(results, first + 1):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(plain["y"](X), X)
        loss.backward()
        optimizer.step()
        assert (result["step"], result["loss"]) == (step, pytest.approx(loss.item(), rel=1e-5))
    torch.testing.assert_close(client.state_dict(learner), plain.state_dict())


def test_a_key_is_applied_once_however_many_send_it(client, learner):
    before = client.describe(learner)["step"]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: client.train(learner, {"x": X}, key="once"), range(4)))
    assert results == [results[0]] * 4
    with pytest.raises(ConflictError):
        client.train(learner, {"x": X + 1}, key="once")
    assert client.describe(learner)["step"] == before + 1


def test_a_step_that_fails_changes_nothing(http, client, learner):
    before = client.state_dict(learner), client.describe(learner)["step"]
    train = "/v1/pipelines/learner/train"
    good = {"inputs": {"x": [[1, 1]]}}
    assert_error(http.post(train, json={"inputs": {"x": [["NaN", 1]]}}), 422, "loss")
    assert_error(http.post(train, json=good | {"micro_batches": 0}), 422, "micro_batches")
    assert_error(http.post(train, json=good, headers={"Idempotency-Key": "k" * 256}), 422, "255")
    torch.testing.assert_close(
        (client.state_dict(learner), client.describe(learner)["step"]), before
    )


def test_a_pipeline_with_no_loss_cannot_train(http, gate):
    response = http.post("/v1/pipelines/gated/train", json={"inputs": {"x": [[1, 1]]}})
    assert_error(response, 422, "loss")


def test_new_weights_take_effect_between_requests(client, learner):
    def filled(value):
        return {"y.weight": torch.full([2, 2], value), "y.bias": torch.full([2], value)}

    client.load_state_dict(learner, filled(0.0))
    with under_load(client, learner, torch.ones(1, 2)) as answers:
        for value in [1.0, 0.0] * 5 + [1.0]:
            client.load_state_dict(learner, filled(value))
        wait_until(lambda: (3, 3) in answers)
    assert answers == {(0, 0), (3, 3)}


def test_wrong_weights_change_nothing(http, client, learner):
    before = client.state_dict(learner)
    with pytest.raises(InputError, match=r"y\.bias"):
        client.load_state_dict(learner, {"y.weight": torch.rand(2, 2), "y.bias": torch.rand(3)})
    response = http.put("/v1/pipelines/learner/weights", content=b"not safetensors")
    assert_error(response, 400, "safetensors")
    assert "/tmp" not in response.text
    torch.testing.assert_close(client.state_dict(learner), before)


def test_readyz_tells_of_a_recovery_and_requests_wait_it_out(http, client, learner):
    client.train(learner, {"x": X})
    expected = client.run(learner, x=X)
    os.kill(client.describe(learner)["workers"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: http.get("/readyz").status_code == 503)
    assert http.get("/healthz").status_code == 200
    assert client.run("digits", pixels=torch.ones(1, 64))
    assert torch.equal(client.run(learner, x=X)["y"], expected["y"])
    assert client.ready()


def test_the_client_gives_a_skipped_steps_norm_as_a_number(rest_server, client):
    rest_server.create(LEARNER | {"name": "halved", "autocast": "float16"})
    result = client.train("halved", {"x": X * 100})
    rest_server.http.delete("/v1/pipelines/halved")
    assert result["skipped"] and result["grad_norm"] == float("inf")
