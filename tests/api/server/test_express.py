"""The express lane answers as the application does, and leaves it all that is not plain."""

import asyncio
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import pytest
import safetensors.torch
import torch
import uvicorn
from uvicorn.server import ServerState

from hetero.api.app import create_app
from hetero.api.server.express.connection import ExpressConnection
from hetero.api.server.express.router import ExpressRouter
from hetero.service.service import Service
from hetero.service.settings import Settings
from tests.api.v1.test_queue import RUN, wait_for_queue

INFER = "/v2/models/gated/infer"
SAFETENSORS = "application/x-safetensors"


def head(*lines, start=f"POST {RUN} HTTP/1.1", length=2):
    return "\r\n".join([start, "Host: localhost", f"Content-Length: {length}", *lines, "", ""])


def message(body, *lines, path=RUN):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(*lines, start=f"POST {path} HTTP/1.1", length=len(body)).encode() + body


def doubling(number, width=2):
    return {"inputs": {"x": [[number] * width]}, "outputs": ["y"]}


class Wire:
    """A connection whose packets the test chooses."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send = self.socket.sendall
        self._file = self.socket.makefile("rb")

    def read(self):
        status = int(self._file.readline().split()[1])
        headers = {name.lower(): v for name, v in http.client.parse_headers(self._file).items()}
        return status, headers, self._file.read(int(headers["content-length"]))

    def y(self):
        return json.loads(self.read()[2])["outputs"]["y"]

    def close(self):
        self._file.close()
        self.socket.close()


@pytest.fixture
def wire(rest_server, gate):
    connection = Wire(rest_server.port)
    connection.send(message(doubling(0)))  # so that its signature is cached
    connection.read()
    yield connection
    connection.close()


def passes(text, **settings):
    return ExpressRouter(Settings(**settings)).match(text.encode()) is not None


@pytest.mark.parametrize(
    "text",
    [
        head("Content-Length: 2"),
        head("Transfer-Encoding: chunked"),
        head("Content-Encoding: gzip"),
        head("Expect: 100-continue"),
        head("Connection: close"),
        head("Connection: Upgrade", "Upgrade: h2c"),
        head("Host: evil.example"),
        head("Origin: http://evil.example"),
        head("Sec-Fetch-Site: cross-site"),
        head("no colon"),
        head(length=1 << 20),
        head(length=0),
        head(length=-2),
        head(start=f"POST {RUN} HTTP/1.0"),
        head(start=f"GET {RUN} HTTP/1.1"),
        head(start=f"POST {RUN}?outputs=y HTTP/1.1"),
        head(start="POST /v1/pipelines/gated/train HTTP/1.1"),
        head(start="POST /v2/models/gated/versions/2/infer HTTP/1.1"),
        head("Inference-Header-Content-Length: x", start=f"POST {INFER} HTTP/1.1"),
        head()[:-2],
        "",
    ],
)
def test_only_a_plain_head_passes(text):
    assert not passes(text)


def test_the_lane_needs_the_token_and_keeps_the_limit_on_bodies():
    assert passes(head()) and passes(head("Authorization: Bearer right"), token="right")
    assert not passes(head(), token="right")
    assert not passes(head("Authorization: Bearer wrong"), token="right")
    assert not passes(head(length=101), max_body_bytes=100)


def v2(x, **more):
    entry = {"name": "x", "datatype": "FP32", "shape": [1, len(x)], "data": x}
    return {"inputs": [entry], "id": "mine", **more}


@pytest.mark.parametrize(
    ("path", "body", "lines", "status"),
    [
        (RUN, {"inputs": {"x": [[0.1, 2]]}}, [], 200),
        (RUN, {"inputs": {"x": [["NaN", True]]}, "outputs": ["cost", "y"]}, [], 200),
        (RUN, doubling(1, width=20_000), [], 200),
        (RUN, doubling(1), [f"Accept: {SAFETENSORS}"], 200),
        (
            RUN,
            safetensors.torch.save({"x": torch.ones(1, 2)}),
            [f"Content-Type: {SAFETENSORS}"],
            200,
        ),
        (RUN, doubling(1) | {"gradients": {"of": "cost", "wrt": ["x"]}}, [], 200),
        (RUN, doubling(-1), [], 422),
        (RUN, doubling(1e39), [], 422),
        (RUN, {"inputs": {"x": [[1, 2], [3]]}}, [], 422),
        (RUN, doubling(1) | {"outputs": ["z"]}, [], 422),
        (RUN, b"{", [], 400),
        ("/v1/pipelines/nothing/run", doubling(1), [], 404),
        (INFER, v2([1, 2]), [], 200),
        (INFER, v2([1, 2], parameters={"binary_data_output": True}), [], 200),
        (INFER, v2([1, 2], outputs=[{"name": "halves.1"}]), ["Accept-Encoding: gzip"], 200),
        (INFER, v2([1, 2], outputs=[{"name": "halves.7"}]), [], 422),
        (INFER, v2([-1, 2]), [], 422),
        (
            INFER,
            {"inputs": [{"name": "x", "datatype": "INT8", "shape": [1, 2], "data": [1, 2]}]},
            [],
            200,
        ),
        (INFER, {"inputs": []}, [], 422),
    ],
    ids=lambda _: "",
)
def test_both_ways_give_the_same_answer(wire, path, body, lines, status):
    answers = []
    for detour in (["Content-Encoding: identity"], []):
        text = json.dumps(body, separators=",:").encode() if isinstance(body, dict) else body
        wire.send(message(text, "X-Request-Id: same", *lines, *detour, path=path))
        answers.append(wire.read())
        del answers[-1][1]["date"]
    assert answers[0] == answers[1] and answers[0][0] == status


@pytest.mark.parametrize("width", [2, 37], ids=["a known shape", "a new shape"])
def test_a_plain_request_takes_the_lane(wire, width):
    def first_header(*lines):
        wire.send(message(doubling(1, width), *lines))
        return next(iter(wire.read()[1]))

    # The order of the headers is the one trace that the lane leaves.
    assert (first_header(), first_header("Content-Encoding: identity")) == (
        "content-length",
        "date",
    )


def test_a_request_may_come_in_any_pieces(wire, http):
    whole = message(doubling(3))
    body_start = whole.index(b"\r\n\r\n") + 4
    for cut in (1, body_start - 1, body_start, body_start + 1, len(whole) - 1):
        wire.send(whole[:cut])
        http.get("/healthz")  # by now the server has read the first piece
        wire.send(whole[cut:])
        assert wire.y() == [[6, 6]]


def test_a_body_that_looks_like_a_request_is_only_a_body(wire, http):
    inner = message(doubling(5))
    wire.send(head("Content-Encoding: identity", length=len(inner)).encode())
    http.get("/healthz")
    wire.send(inner)
    assert wire.read()[0] == 400


def test_requests_sent_ahead_are_answered_in_order(wire, gate):
    with gate.closed():
        wire.send(message(doubling(1)))
        gate.wait_for_batch()
        wire.send(message(doubling(2)) + message(doubling(3)))
    assert [wire.y() for _ in range(3)] == [[[2, 2]], [[4, 4]], [[6, 6]]]
    wire.send(message(doubling(4)))
    assert wire.y() == [[8, 8]]


def test_a_client_that_leaves_the_lane_is_counted_and_frees_its_place(wire, http, gate):
    with gate.closed():
        wire.send(message(doubling(1), "X-Request-Id: leaver"))
        gate.wait_for_batch()
        wire.close()
        wait_for_queue(http, 0)
    assert 'status="499"' in http.get("/metrics").text
    assert http.post(RUN, json=doubling(2)).json() == {"outputs": {"y": [[4, 4]]}}


def test_many_connections_each_get_their_own_answers(rest_server, wire):
    def converse(first):
        own = Wire(rest_server.port)
        for number in range(first, first + 50):
            own.send(message(doubling(number)))
            assert own.y() == [[2 * number] * 2]
        own.close()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(converse, range(0, 800, 100)))


def test_merged_rows_of_json_each_get_plain_pytorchs_answer(rest_server, http):
    layer = {"name": "y", "type": "Linear", "args": {"in_features": 2, "out_features": 3}}
    rest_server.create(
        {
            "name": "rows",
            "inputs": {"x": {"shape": [-1, 2]}},
            "modules": [layer],
            "batching": {"max_size": 16},
        }
    )
    weights = safetensors.torch.load(http.get("/v1/pipelines/rows/weights").content)
    wires = [Wire(rest_server.port) for _ in range(8)]
    generator = torch.Generator().manual_seed(0)
    for turn in range(20):
        inputs = [torch.randn(1 + number % 2, 2, generator=generator) for number in range(8)]
        inputs[0][0] = 3e38 if turn % 5 == 4 else 0  # its answer may not be finite
        for own, x in zip(wires, inputs, strict=True):
            own.send(message({"inputs": {"x": x.tolist()}}, path="/v1/pipelines/rows/run"))
        for own, x in zip(wires, inputs, strict=True):
            y = torch.tensor([[float(value) for value in row] for row in own.y()])
            torch.testing.assert_close(y, x @ weights["y.weight"].T + weights["y.bias"])
    for own in wires:
        own.close()
    statistics = http.get("/v2/models/rows/stats").json()["model_stats"][0]
    assert statistics["inference_stats"]["success"]["count"] == 160 > statistics["execution_count"]
    http.delete("/v1/pipelines/rows")


def test_a_connection_is_closed_once_the_lane_has_left_it_idle_and_not_before(monkeypatch):
    clock = MagicMock(monotonic=lambda: now)
    monkeypatch.setattr("hetero.api.server.express.connection.time", clock)
    now, app = 0, create_app(Service(Settings()))
    served = app.state.service.pipelines["gated"] = MagicMock()
    transport = MagicMock(is_closing=lambda: False, get_extra_info=lambda _: None)

    async def scenario():
        nonlocal now
        config = uvicorn.Config(app, log_config=None, timeout_keep_alive=75)
        connection = ExpressConnection(
            app, ExpressRouter(Settings()), config=config, server_state=ServerState(), app_state={}
        )
        connection.connection_made(transport)
        connection.data_received(message({"inputs": {}}))
        now = 100
        connection.timeout_keep_alive_handler()  # in the midst of a request
        served.submit.call_args.args[2]({}, None)
        now = 174
        connection.timeout_keep_alive_handler()
        assert transport.write.called and not transport.close.called
        now = 175
        connection.timeout_keep_alive_handler()
        assert transport.close.called

    asyncio.run(scenario())
