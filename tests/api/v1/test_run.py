import gzip
import json
import socket
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional

from hetero.errors import InputError, NotFoundError, UnavailableError
from tests.api.support import assert_error
from tests.server import ROOT, free_port

RUN = "/v1/pipelines/digits/run"
SAFETENSORS = "application/x-safetensors"
ROW = [1.0] * 64


@pytest.fixture(scope="module")
def pixels():
    table = np.loadtxt(ROOT / "examples/digits.csv", delimiter=",", skiprows=1, dtype=np.float32)
    return torch.from_numpy(table[:, :64].copy())


def plain_digits(weights, pixels):
    scaled = (pixels.double() * 0.0625).float()
    code = functional.linear(scaled, weights["encoded.weight"], weights["encoded.bias"]).relu()
    decoded = functional.linear(code, weights["decoded.weight"], weights["decoded.bias"])
    return {"error": functional.mse_loss(decoded, scaled), "sparsity": code.abs().sum()}


def test_digits_gives_plain_pytorchs_values_from_two_actors(rest_server, http, client, pixels):
    workers = http.get("/v1/pipelines/digits").json()["workers"]
    pids = {worker["pid"] for worker in workers}
    assert [worker["declared_device"] for worker in workers] == ["cpu", "cuda"]
    assert len(pids) == 2
    assert pids <= {process.pid for process in rest_server.descendants()}

    request = {"inputs": {"pixels": pixels.tolist()}}
    request["gradients"] = {"of": "sparsity", "wrt": ["pixels"]}
    answer = http.post(RUN, json=request).json()

    leaf = pixels.clone().requires_grad_()
    expected = plain_digits(client.state_dict("digits"), leaf)
    expected["sparsity"].backward()
    assert answer["outputs"] == pytest.approx({k: v.item() for k, v in expected.items()}, rel=1e-5)
    torch.testing.assert_close(torch.tensor(answer["gradients"]["pixels"]), leaf.grad)


def test_the_client_takes_tensors_arrays_and_lists(client, pixels):
    rows = pixels[:5]
    expected = plain_digits(client.state_dict("digits"), rows)
    for value in (rows, rows.double(), rows.numpy(), rows.tolist(), rows.T.contiguous().T):
        torch.testing.assert_close(client.run("digits", {"pixels": value}), expected)
    assert list(client.run("digits", pixels=rows, outputs=["error"])) == ["error"]


def test_the_client_gives_gradients(client, pixels):
    leaf = pixels[:3].clone().requires_grad_()
    plain_digits(client.state_dict("digits"), leaf)["error"].backward()
    for value in (leaf, leaf.tolist()):
        _, gradients = client.gradients("digits", {"pixels": value}, "error", ["pixels"])
        torch.testing.assert_close(gradients, {"pixels": leaf.grad})


def test_the_client_raises_the_servers_errors(client):
    with pytest.raises(NotFoundError, match="did you mean 'digits'"):
        client.describe("digit")
    with pytest.raises(InputError, match="shape") as caught:
        client.run("digits", pixels=torch.zeros(2, 3))
    assert caught.value.field == "inputs.pixels"
    assert client.ready()


def test_the_client_names_a_server_that_is_not_there(client):
    with type(client)(f"http://127.0.0.1:{free_port()}", trust_env=False) as lost:
        assert not lost.ready()
        with pytest.raises(UnavailableError, match="hetero serve"):
            lost.pipelines()


def test_the_client_does_not_retry_for_ever_and_tells_a_silent_server_from_none(client):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with (
            type(client)(url, timeout=0.1, retries=-1, trust_env=False) as waiting,
            pytest.raises(UnavailableError, match=r"frozen.*`timeout`"),
        ):
            waiting.run("digits", pixels=[ROW])


def test_safetensors_in_and_out_with_no_help_from_the_client(http, gate):
    x = torch.arange(8.0).reshape(2, 4)
    response = http.post(
        "/v1/pipelines/gated/run?of=cost&wrt=x",
        content=safetensors.torch.save({"x": x}),
        headers={"Content-Type": SAFETENSORS, "Accept": SAFETENSORS},
    )
    assert response.headers["content-type"] == SAFETENSORS
    expected = {"y": 2 * x, "cost": 2 * x.sum(), "gradients.x": 2 * x.sign()}
    expected |= {"halves.0": 2 * x[:, :2], "halves.1": 2 * x[:, 2:], "mean": 2 * x.mean(0)}
    torch.testing.assert_close(safetensors.torch.load(response.content), expected)


def test_options_in_the_query_count_beside_json_too(http, gate):
    def run(query, **options):
        body = {"inputs": {"x": [[1, -0.0]]}, **options}
        return http.post(f"/v1/pipelines/gated/run?{query}", json=body)

    cost = {"outputs": {"cost": 2}}
    assert run("outputs=cost").json() == run("outputs=cost", outputs=["cost"]).json() == cost
    assert run("of=cost&wrt=x", outputs=["cost"]).json() == cost | {"gradients": {"x": [[2, 0]]}}
    assert_error(run("outputs=y", outputs=["cost"]), 422, "disagree", field="outputs")
    assert_error(run("of=cost&of=mean&wrt=x"), 422, "several", field="of")
    assert_error(run("wrt=x"), 422, "query")


def test_training_reads_the_query_beside_json_too(http):
    def train(query, **options):
        body = {"inputs": {"pixels": [ROW]}, **options}
        return http.post(f"/v1/pipelines/digits/train?{query}", json=body)

    assert_error(train("micro_batches=0"), 422, "micro_batches")
    assert_error(train("micro_batches=two"), 422, "whole number", field="micro_batches")
    assert_error(train("micro_batches="), 422, "whole number", field="micro_batches")
    assert_error(train("micro_batches=1&micro_batches=2"), 422, "several", field="micro_batches")
    assert_error(train("microbatches=2"), 422, "did you mean 'micro_batches'")
    assert_error(train("outputs=error"), 422, "takes micro_batches", field="outputs")
    assert_error(train("micro_batches=2", micro_batches=3), 422, "disagree")
    assert_error(train("micro_batches=2", micro_batches=1), 422, "disagree")
    assert_error(train("outputs=error"), 422, "outputs")


def test_values_that_are_not_finite_are_strings_both_ways(http, gate):
    body = {"inputs": {"x": [["NaN", "Infinity", 1]]}, "outputs": ["y", "cost"]}
    response = http.post("/v1/pipelines/gated/run", json=body)
    assert response.json() == {"outputs": {"y": [["NaN", "Infinity", 2.0]], "cost": "NaN"}}


def test_a_large_json_body_and_answer(http, gate):
    x = torch.rand(300, 1000)
    body = {"inputs": {"x": x.tolist()}, "outputs": ["y"]}
    answer = http.post("/v1/pipelines/gated/run", json=body).json()
    assert torch.equal(torch.tensor(answer["outputs"]["y"]), 2 * x)


@pytest.mark.parametrize(
    ("name", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_compressed_bodies(http, name, compress):
    body = json.dumps({"inputs": {"pixels": [ROW] * 10}}).encode()
    headers = {"Content-Encoding": name}
    plain = http.post(RUN, content=body).json()
    assert http.post(RUN, content=compress(body), headers=headers).json() == plain
    for broken in (compress(body)[:-5], compress(body) + b"more", body):
        assert_error(http.post(RUN, content=broken, headers=headers), 400, name)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "JSON"),
        (b'{"inputs": {"pixels": [[NaN]]}}', 400, '"NaN"'),
        (b'{"inputs": {"\xff": 1}}', 400, "UTF-8"),
        (b'{"inputs": {"pixels": %b}}' % (b"[" * 40 + b"]" * 40), 413, "nested"),
        (b'{"inputs": {"pixels": %b}}' % (b"[" * 10**6 + b"]" * 10**6), 413, "nested"),
        ([], 422, "object"),
        ({"input": {}}, 422, "did you mean 'inputs'"),
        ({"inputs": {}}, 422, "'pixels' is missing"),
        ({"inputs": {"pixel": [ROW]}}, 422, "did you mean 'pixels'"),
        ({"inputs": {"pixels": [[1, 2]]}}, 422, "shape"),
        ({"inputs": {"pixels": [ROW, [1]]}}, 422, "ragged"),
        ({"inputs": {"pixels": [ROW]}, "outputs": ["eror"]}, 422, "did you mean 'error'"),
        ({"inputs": {"pixels": [ROW]}, "gradients": {"of": "no", "wrt": ["pixels"]}}, 422, "no"),
        ({"inputs": {"pixels": [ROW]}, "gradients": {"of": "error", "wrt": ["no"]}}, 422, "no"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_one_sentence_and_the_next_request_works(http, body, status, words):
    content = body if isinstance(body, bytes) else json.dumps(body)
    assert_error(http.post(RUN, content=content), status, words)
    assert http.post(RUN, json={"inputs": {"pixels": [ROW]}}).status_code == 200


def test_a_body_that_is_not_safetensors(http):
    response = http.post(RUN, content=b"\x80\x04pickle", headers={"Content-Type": SAFETENSORS})
    assert_error(response, 400, "safetensors")


def test_a_module_that_raises_is_named(http, gate):
    response = http.post("/v1/pipelines/gated/run", json={"inputs": {"x": [[-1, 1]]}})
    assert_error(response, 422, "'y'", "no negative numbers")


def test_unknown_routes_and_methods_have_the_error_form(http):
    assert_error(http.get("/v1/nothing"), 404, "/docs")
    assert_error(http.get(RUN), 405, "GET")
    assert_error(http.post("/v1/pipelines/nothing/run", json={}), 404, "'nothing'")


def test_a_server_with_no_state_folder_says_so(rest_server):
    assert "will not outlive" in rest_server.log
