"""Clients that stop sending or reading are cut off, and those that are merely slow are served."""

import contextlib
import http.client
import json
import os
import select
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import safetensors.torch
import torch

from tests.api.support import assert_error
from tests.server import Server, wait_until
from tests.service.test_lifecycle import certificate  # noqa: F401

DEADLINE = 3
PATIENCE = 8 * DEADLINE  # far under the 75 s that an idle connection is kept
WIDTH = 3_000_000
ANSWER_BYTES = 4 * WIDTH
RUN = "/v1/pipelines/wide/run"
WEIGHTS = "/v1/pipelines/wide/weights"
SAFETENSORS = "Accept: application/x-safetensors"

WIDE = {
    "name": "wide",
    "inputs": {"x": {"shape": [-1, 1]}},
    "modules": [
        {"name": "y", "type": "Linear", "args": {"in_features": 1, "out_features": WIDTH}},
        {"name": "same", "type": "Identity", "inputs": "x"},
    ],
    "outputs": ["y", "same"],
}


def message(start, *lines, body=b""):
    lines = [f"{start} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *lines]
    return "\r\n".join([*lines, "", ""]).encode() + body


def run(output, *lines, x=1, padding=0):
    body = json.dumps({"inputs": {"x": [[x]]}, "outputs": [output]}).encode()
    return message(f"POST {RUN}", *lines, body=body + b" " * padding)


V2_BODY = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}],
    "parameters": {"binary_data_output": True},
}
LARGE = {
    "v1": run("y", SAFETENSORS),
    "closing": run("y", SAFETENSORS, "Connection: close"),
    "v2": message("POST /v2/models/wide/infer", body=json.dumps(V2_BODY).encode()),
    "weights": message(f"GET {WEIGHTS}"),
    "pipelined": run("y", SAFETENSORS) * 3,
}


class Peer:
    """A client that reads and writes only when it is told to."""

    def __init__(self, server, first=b""):
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(("127.0.0.1", server.port))
        if server.trust:
            self.socket = server.trust.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall
        self.send(first)

    def head(self):
        status = int(self.file.readline().split()[1])
        return status, int(http.client.parse_headers(self.file)["content-length"])

    def answer(self):
        status, length = self.head()
        body = self.file.read(length)
        assert len(body) == length
        return status, body

    def is_closed(self):
        """By the server. This reads nothing."""
        poll = select.poll()
        poll.register(self.socket, select.POLLRDHUP)
        return bool(poll.poll(0))

    def close(self):
        self.file.close()
        self.socket.close()


@pytest.fixture(scope="module", params=["plain", pytest.param("tls", marks=pytest.mark.long)])
def server(request):
    flags, trust = ["--deadline", DEADLINE, "--max-buffered-bytes", 12 * ANSWER_BYTES], None
    if request.param == "tls":
        certfile, keyfile = request.getfixturevalue("certificate")
        flags += ["--ssl-certfile", certfile, "--ssl-keyfile", keyfile]
        trust = ssl.create_default_context(cafile=certfile)
    with Server(*flags, tls=trust) as server:
        server.trust = trust
        server.create(WIDE)
        for warming in (LARGE["v1"], run("same")):  # a new shape's first request is slow
            with contextlib.closing(Peer(server, warming)) as peer:
                assert peer.answer()[0] == 200
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as stack:
        yield lambda first=b"": stack.enter_context(contextlib.closing(Peer(server, first)))


def wait_until_closed(peers):
    with contextlib.suppress(AssertionError):
        wait_until(lambda: all(peer.is_closed() for peer in peers.values()), PATIENCE)
    assert [name for name, peer in peers.items() if not peer.is_closed()] == []


def test_a_request_that_stalls_or_trickles_ends_and_an_idle_connection_stays(connect):
    whole = run("same", padding=5000)
    head = whole[: whole.index(b"\r\n\r\n") + 4]
    chunked = head.replace(b"Content-Length", b"Transfer-Encoding: chunked\r\nIgnored")
    starts = {
        "half a head": (head[:30], 408),
        "a trickling head": (head[:-2] + b"Long: ", 408),
        "no body": (head, 400),
        "half a body": (whole[:-100], 400),
        "a trickling body": (head + b"{", 400),
        "half a chunk": (chunked + b"ff\r\n{", 400),
        "a trickling body after a refusal": (head.replace(b"wide", b"none"), 404),
        "an empty line": (b"\r\n", None),
    }
    peers, statuses = {"nothing": connect()}, {}
    for before in (b"", run("same"), message("GET /healthz")):
        for name, (start, status) in starts.items():
            peer = peers[name, before] = connect(before)
            assert not before or peer.answer()[0] == 200
            peer.send(start)
            statuses[name, before] = status
    idle = connect(run("same"))
    assert idle.answer()[0] == 200

    give_up = time.monotonic() + PATIENCE
    while waiting := [key for key, peer in peers.items() if not peer.is_closed()]:
        assert time.monotonic() < give_up, waiting
        for key in waiting:
            if "trickling" in key[0]:
                with contextlib.suppress(OSError):
                    peers[key].send(b" ")
        time.sleep(0.2)

    for key, expected in statuses.items():
        if expected and "trickling" not in key[0]:  # a reset may overtake a trickler's answer
            status, body = peers[key].answer()
            assert (status, f"{DEADLINE} s" in json.loads(body)["error"]) == (expected, True), key
    idle.send(run("same"))
    assert idle.answer()[0] == 200


def test_slow_and_steady_clients_are_served_long_past_the_deadline(connect):
    steps = 20 * DEADLINE  # of 0.1 s

    def upload(peer):
        whole = run("same", padding=steps * 4000)
        for start in range(0, len(whole), 4000):
            peer.send(whole[start : start + 4000])
            time.sleep(0.1)
        return peer.answer()

    def download(peer, length):
        """So slowly that the kernel's buffers alone would outlast the deadline."""
        body = b""
        for _ in range(steps):
            body += peer.file.read(32 * 1024)
            time.sleep(0.1)
        return body + peer.file.read(length - len(body))

    with ThreadPoolExecutor(len(LARGE) + 1) as pool:
        uploaded, downloads = pool.submit(upload, connect()), {}
        for name, request in LARGE.items():
            peer = connect(request)
            status, length = peer.head()
            assert status == 200, name
            downloads[name] = length, pool.submit(download, peer, length)
    assert uploaded.result() == (200, b'{"outputs":{"same":[[1.0]]}}')
    for name, (length, body) in downloads.items():
        assert len(body.result()) == length, name
    weights = safetensors.torch.load(downloads["weights"][1].result())
    y = weights["y.weight"].T + weights["y.bias"]
    for name in ("v1", "closing", "pipelined"):
        torch.testing.assert_close(safetensors.torch.load(downloads[name][1].result())["y"], y)
    assert [peer.answer()[0] for _ in range(2)] == [200, 200]


def test_a_client_that_stops_reading_is_cut_off(server, connect):
    peers = {name: connect(request) for name, request in LARGE.items()}
    peers["many small ones"] = connect(message("GET /openapi.json") * 500)
    wait_until_closed(peers)
    wait_until(lambda: "read no more of its answer" in server.log)
    process = psutil.Process(server.process.pid)
    wait_until(lambda: not [each for each in process.open_files() if "weights" in each.path], 5)


@pytest.mark.parametrize("way", ["v1", "v2"])
def test_unread_answers_are_bounded_and_then_given_back(server, connect, way):
    unread = []

    def is_refused():
        for peer in unread:  # so that none is cut off meanwhile
            peer.file.read(128 * 1024)
        unread.append(connect(LARGE[way]))
        return unread[-1].head()[0] == 429

    assert any(is_refused() for _ in range(14)) and len(unread) > 5
    assert_error(server.http.get(WEIGHTS), 429, "not yet read", "HETERO_MAX_BUFFERED_BYTES")
    assert connect(run("same")).answer()[0] == 200
    for peer in unread:
        peer.close()
    wait_until(lambda: server.http.get(WEIGHTS).status_code == 200, PATIENCE)


def test_requests_sent_far_ahead_wait_in_the_network_and_keep_their_order(server, connect):
    peer = connect(LARGE["v1"] + b"".join(run("same", x=x) for x in range(300)))
    assert peer.answer()[0] == 200
    assert [json.loads(peer.answer()[1])["outputs"]["same"] for _ in range(300)] == [
        [[x]] for x in range(300)
    ]

    process, flood = psutil.Process(server.process.pid), message("GET /healthz") * 100_000
    before = process.memory_info().rss
    peer.socket.settimeout(1)
    with pytest.raises(OSError):
        for _ in range(20):
            peer.send(flood)
    assert process.memory_info().rss - before < 50 << 20


def test_a_body_may_wait_to_be_asked_for_and_come_in_chunks(connect):
    head, body = run("same", "Expect: 100-continue", padding=1 << 20).split(b"\r\n\r\n")
    peer = connect(head.replace(b"Content-Length", b"Transfer-Encoding: chunked\r\nIgnored"))
    peer.send(b"\r\n\r\n")
    assert peer.file.readline().split()[1] == b"100" and peer.file.readline() == b"\r\n"
    peer.send(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) + run("same"))
    assert peer.answer() == peer.answer() == (200, b'{"outputs":{"same":[[1.0]]}}')


def test_an_answer_under_way_reaches_a_client_that_has_ended_its_side(server, connect):
    if server.trust:
        pytest.skip("Python cannot end one side of a TLS connection")
    peer = connect(LARGE["v1"])
    _, length = peer.head()
    peer.socket.shutdown(socket.SHUT_WR)
    assert len(peer.file.read()) == length


@pytest.mark.parametrize(
    "start", [b"GET /", b"GET / HTTP/1.1\r\nLong: ", b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 5000]
)
def test_a_head_is_bounded(connect, start):
    status, body = connect(start.ljust(64 * 1024, b"a")).answer()
    assert (status, json.loads(body)["code"]) == (431, "too_large")
    assert connect(message("GET /healthz", "Long: " + "a" * 60_000)).answer()[0] == 200


def test_weights_that_miss_the_deadline_are_not_blamed_on_the_disk(server):
    weights = server.http.get(WEIGHTS).content
    (worker,) = server.http.get("/v1/pipelines/wide").json()["workers"]
    with ThreadPoolExecutor(3) as pool:
        os.kill(worker["pid"], signal.SIGSTOP)
        try:
            pool.submit(server.http.get, WEIGHTS)  # this one takes the turn
            wait_until(lambda: 'length{pipeline="wide"} 1' in server.http.get("/metrics").text)
            put = pool.submit(server.http.put, WEIGHTS, content=weights)
            for response in (server.http.get(WEIGHTS), put.result()):
                assert_error(response, 504, f"{DEADLINE} s")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker["pid"], signal.SIGCONT)
