"""Ragged inputs, labels and nulls by every way into a server, and jagged outputs from it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.http as triton

from hetero.data import to_jsonable
from hetero.modules.builtin.hashing import Hash
from tests.api.support import assert_error

RUN = "/v1/pipelines/features/run"
GIVEN = {"tags": [["a", "b"], []], "stars": [5, "1"], "age": [None, 30]}
EXPECTED = {"ids": [Hash(99)(["a", "b"]).tolist(), []], "place": [1, 0], "years": [-1, 30]}


@pytest.fixture(scope="module", autouse=True)
def features(rest_server):
    inputs = {
        "tags": {"dtype": "string", "ragged": True, "separator": " "},
        "stars": {"classes": [1, 5], "shape": [-1]},
        "age": {"missing": -1, "shape": [-1]},
    }
    modules = [
        {"name": "ids", "type": "Hash", "args": {"buckets": 99}, "inputs": "tags"},
        {"name": "place", "type": "Identity", "inputs": "stars"},
        {"name": "years", "type": "Identity", "inputs": "age"},
    ]
    spec = {"name": "features", "inputs": inputs, "modules": modules, "outputs": list(EXPECTED)}
    rest_server.create(spec | {"batching": {"max_size": 64}})
    yield
    rest_server.http.delete("/v1/pipelines/features")


@pytest.mark.parametrize("times", [1, 20_000])
def test_json_and_the_client(http, client, times):
    given, expected = ({k: v * times for k, v in each.items()} for each in (GIVEN, EXPECTED))
    assert http.post(RUN, json={"inputs": given}).json() == {"outputs": expected}
    outputs = client.run("features", given)
    assert outputs["ids"].layout is torch.jagged and to_jsonable(outputs) == expected


def test_numbers_are_labels_in_a_binary_body_too(client):
    assert client.run("features", stars=np.array([5, 1]), outputs=["place"])["place"].tolist() == [
        1,
        0,
    ]


def test_a_form(http):
    fields = [("tags", "a b"), ("tags", ""), ("stars", "5"), ("stars", "1"), ("age", "[null, 30]")]
    answer = http.post(RUN, files=[(name, (None, text)) for name, text in fields])
    assert answer.json() == {"outputs": EXPECTED}


def test_tritons_client(rest_server):
    inputs = [
        triton.InferInput(name, [2], "BYTES").set_data_from_numpy(np.array(texts, object))
        for name, texts in [("tags", ["a b", ""]), ("stars", ["5", "1"])]
    ]
    wanted = [triton.InferRequestedOutput(name) for name in ("ids", "place")]
    with triton.InferenceServerClient(rest_server.url.removeprefix("http://")) as client:
        answer = client.infer("features", inputs, outputs=wanted)
    found = [answer.as_numpy(name).tolist() for name in ("ids.values", "ids.offsets", "place")]
    assert found == [EXPECTED["ids"][0], [0, 2, 2], [1, 0]]


def test_ragged_requests_merge_and_each_gets_its_own_rows(http, client):
    def ask(count):
        tags = [f"t{count}"] * (count % 4)
        found = client.run("features", tags=[tags], outputs=["ids"])["ids"]
        return to_jsonable(found) == [Hash(99)(tags).tolist()]

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(ask, range(120)))
    counted = http.get("/v2/models/features/stats").json()["model_stats"][0]
    assert counted["execution_count"] < counted["inference_stats"]["success"]["count"]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [({"stars": [2, 5]}, "classes '1', '5'"), ({"tags": ["a", "b"]}, "is not a list")],
)
def test_bad_input(http, wrong, words):
    assert_error(http.post(RUN, json={"inputs": GIVEN | wrong}), 422, words)
