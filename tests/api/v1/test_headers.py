"""A user's text in a header: names, keys and tokens, in any script."""

import json
from email.message import EmailMessage
from urllib.parse import quote

import httpx
import pytest
import torch
import tritonclient.http

import hetero
from hetero.errors import ConflictError, InputError, SpecError, UnauthorizedError
from hetero.service.settings import read_settings
from tests.api.support import one_module, without_cluster
from tests.server import wait_until

NAME = "模型-é"
PATH = f"/v1/pipelines/{quote(NAME)}"
X = torch.ones(2, 1)


@pytest.fixture(scope="module")
def created(rest_server):
    training = {"loss": {"y": 1}, "optimizer": {"type": "SGD", "args": {"lr": 0.1}}}
    spec = one_module("PReLU", name=NAME, **training)
    spec["modules"] = [{"name": "层", "type": "PReLU"}, {"name": "y", "type": "L1Cost"}]
    yield rest_server.http.post("/v1/pipelines", json=spec)
    assert rest_server.http.delete(PATH).status_code == 204


def test_the_location_leads_to_the_pipeline(http, created):
    assert (created.status_code, created.headers["Location"]) == (201, PATH)
    assert http.get(PATH).json()["name"] == NAME


@pytest.mark.parametrize("name", [NAME, "digits"])
def test_weights_are_saved_under_the_name(http, created, name):
    parsed = EmailMessage()
    response = http.get(f"/v1/pipelines/{name}/weights")
    parsed["Content-Disposition"] = response.headers["Content-Disposition"]
    assert parsed.get_filename() == f"{name}.safetensors"


def test_the_clients_use_the_name(rest_server, client, created):
    client.load_state_dict(NAME, {"层.weight": torch.tensor([0.5])})
    assert client.state_dict(NAME) == {"层.weight": 0.5}
    assert client.run(NAME, x=-X) == {"y": 1}
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{rest_server.port}") as triton:
        assert triton.get_model_metadata(NAME)["name"] == NAME
        x = tritonclient.http.InferInput("x", [2, 1], "FP32").set_data_from_numpy(X.numpy())
        assert triton.infer(NAME, [x]).as_numpy("y") == 2


def test_the_name_shows_in_metrics_the_log_and_the_page(rest_server, http, created):
    request_id = http.get(PATH).headers["X-Request-Id"]
    assert f'hetero_pipeline_ready{{pipeline="{NAME}"}} 1' in http.get("/metrics").text
    assert f"<h2>{NAME}</h2>" in http.get("/").text
    (line,) = wait_until(lambda: [x for x in rest_server.log.splitlines() if request_id in x])
    assert json.loads(line)["pipeline"] == NAME


def test_a_key_in_any_script_counts_once(client, created):
    key = "批" * 255
    first = client.train(NAME, {"x": X}, key=key)
    assert client.train(NAME, {"x": X}, key=key) == first
    with pytest.raises(ConflictError, match=key):
        client.train(NAME, {"x": 2 * X}, key=key)


@pytest.mark.parametrize("key", ["a\nb", " a", "\ud800"])
def test_a_key_that_no_header_can_carry_is_not_blamed_on_the_server(client, key):
    with pytest.raises(InputError, match="key"):
        client.train("digits", {"x": X}, key=key)


def test_a_token_may_be_in_any_script_and_end_with_a_line_break():
    app = without_cluster(token="пароль\n")

    def forward(request):
        answer = app.get(request.url.path, headers=request.headers.raw)
        return httpx.Response(answer.status_code, content=answer.content)

    transport = httpx.MockTransport(forward)
    assert hetero.Client(token="пароль\n", transport=transport).pipelines() == []
    with pytest.raises(UnauthorizedError):
        hetero.Client(token="пароли", transport=transport).pipelines()


def test_a_token_that_no_header_can_carry_is_refused_and_never_shown(monkeypatch):
    for token in ("sec\nret", " \n"):
        monkeypatch.setenv("HETERO_TOKEN", token)
        with pytest.raises(SpecError, match="HETERO_TOKEN cannot be used") as refused:
            read_settings()
        assert "sec" not in str(refused.value)
    with pytest.raises(InputError, match="token") as refused:
        hetero.Client(token="sec\nret")
    assert "sec\nret" not in str(refused.value)
