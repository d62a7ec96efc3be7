"""Requests as they cross a connection: in pieces, sent ahead, abandoned, and many at once."""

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

from hetero.api.server.connection import CHECK_SECONDS, BoundedConnection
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
def test_a_connection_is_kept_after_any_answer(wire, path, body, lines, status):
    answers = []
    for encoding in (["Content-Encoding: identity"], []):
        text = json.dumps(body, separators=",:").encode() if isinstance(body, dict) else body
        wire.send(message(text, "X-Request-Id: same", *lines, *encoding, path=path))
        answers.append(wire.read())
        del answers[-1][1]["date"]
    assert answers[0] == answers[1] and answers[0][0] == status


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
    wire.send(head(length=len(inner)).encode())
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


def test_a_client_that_leaves_is_counted_and_frees_its_place(wire, http, gate):
    with gate.closed():
        wire.send(message(doubling(1), "X-Request-Id: leaver"))
        gate.wait_for_batch()
        wire.close()
        wait_for_queue(http, 0)
    assert 'status="499"' in http.get("/metrics").text
    assert http.post(RUN, json=doubling(2)).json() == {"outputs": {"y": [[4, 4]]}}


def test_a_client_that_leaves_after_a_large_body_frees_its_place(wire, http, gate):
    with gate.closed():
        wire.send(message(json.dumps(doubling(1)).encode().ljust(70_000)))
        gate.wait_for_batch()
        wire.close()
        wait_for_queue(http, 0)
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


def test_a_connection_is_closed_once_it_has_been_idle_and_not_before():
    transport = MagicMock(
        is_closing=lambda: False, get_extra_info=lambda _: None, get_write_buffer_size=lambda: 0
    )
    may_answer = asyncio.Event()

    async def app(scope, receive, send):
        await may_answer.wait()
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def scenario():
        config, state = uvicorn.Config(app, log_config=None), ServerState()
        connection = BoundedConnection(60, config=config, server_state=state, app_state={})
        connection.connection_made(transport)

        def let_pass(seconds):
            for _ in range(round(seconds / CHECK_SECONDS)):
                connection.check_progress()

        for _ in range(2):
            connection.data_received(message({}))
            let_pass(100)  # in the midst of a request
            may_answer.set()
            await asyncio.gather(*state.tasks)
            let_pass(74)
            assert transport.write.called and not transport.close.called
        let_pass(2)
        assert transport.close.called

    asyncio.run(scenario())
