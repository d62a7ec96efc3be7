"""Real servers that start, stop, are killed and come back."""

import shutil
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import psutil
import pytest
import torch

import hetero
from hetero.errors import StorageError, UnauthorizedError
from tests.api.support import ALLOWED, GateControl, assert_error, one_module
from tests.server import Server, is_running, wait_until
from tests.service.test_state_folder import SAMPLE

X = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
SAMPLE_WEIGHTS = {"y.weight": torch.tensor([[0.5, 0.25]]), "y.bias": torch.tensor([1.0])}


def plain_sample(steps):
    """The sample folder's pipeline was given SAMPLE_WEIGHTS, and took two steps on X."""
    model = torch.nn.ModuleDict({"y": torch.nn.Linear(2, 1)})
    model.load_state_dict(SAMPLE_WEIGHTS)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        model["y"](X).abs().sum().backward()
        optimizer.step()
    return model.state_dict()


def assert_all_end(processes):
    assert processes
    wait_until(lambda: not any(map(is_running, processes)), seconds=60)


def test_the_sample_folder_opens_and_survives_a_full_disk_and_a_kill(tmp_path):
    state = shutil.copytree(SAMPLE, tmp_path / "state")
    marker = tmp_path / "marker"
    server = Server("--state-dir", state, "--allow-import", ALLOWED)
    with server, hetero.Client(server.url, trust_env=False) as client:
        torch.testing.assert_close(client.state_dict("sample"), plain_sample(steps=2))
        assert client.train("sample", {"x": X}, key="second")["step"] == 2
        client.create(one_module(f"{ALLOWED}:FailsInWorker", {"marker": str(marker)}))
        client.load_state_dict("one", {"y.weight": torch.tensor([7.0])})

        process = psutil.Process(server.process.pid)
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        no_growth = (state / "state.sqlite3-wal").stat().st_size
        process.rlimit(psutil.RLIMIT_FSIZE, (no_growth, limits[1]))
        with pytest.raises(StorageError):
            client.train("sample", {"x": X + 1}, key="third")
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
        third = client.train("sample", {"x": X}, key="third")
        weights = client.state_dict("sample")
        torch.testing.assert_close(weights, plain_sample(steps=3))

        descendants = server.descendants()
        server.kill()
        assert_all_end(descendants)
        marker.touch()
        server.start()
        torch.testing.assert_close(client.state_dict("sample"), weights, rtol=0, atol=0)
        assert client.train("sample", {"x": X}, key="third") == third
        assert client.train("sample", {"x": X})["step"] == 4
        torch.testing.assert_close(client.state_dict("sample"), plain_sample(steps=4))

        failed = client.describe("one")
        assert (failed["state"], client.ready()) == ("failed", False)
        assert server.http.get("/readyz?any=true").status_code == 200
        assert "the marker is there" in failed["failure"]
        response = server.http.post("/v1/pipelines/one/run", json={"inputs": {"x": [[1]]}})
        assert_error(response, 503, "the marker is there")
        assert len(list(state.glob("snapshots/*"))) == 2
        client.delete("one")
        assert client.ready()
        assert len(list(state.glob("snapshots/*"))) == 1


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("certificate")
    if shutil.which("openssl") is None:
        pytest.skip("needs openssl to make a certificate")
    files = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    subprocess.run(
        [*command.split(), "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]],
        check=True,
        capture_output=True,
    )
    return files


def port_is_closed(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


@pytest.mark.slow
def test_over_tls_with_a_token_sigterm_finishes_the_request_in_hand(tmp_path, certificate):
    trust = ssl.create_default_context(cafile=certificate[0])
    flags = ["--ssl-certfile", certificate[0], "--ssl-keyfile", certificate[1]]
    gate = GateControl(tmp_path)
    with (
        Server(*flags, "--allow-import", ALLOWED, token="secret", tls=trust) as server,
        hetero.Client(server.url, "secret", verify=trust, trust_env=False) as client,
        hetero.Client(server.url, "wrong", verify=trust, trust_env=False) as stranger,
        ThreadPoolExecutor(3) as pool,
    ):
        with pytest.raises(UnauthorizedError):
            stranger.pipelines()
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{server.port}/healthz", trust_env=False)
        client.create(one_module("ReLU", modules=[gate.module]))
        descendants = server.descendants()
        client.run("one", x=X)  # so that the next like it needs no validation
        with gate.closed():
            answers = [pool.submit(client.run, "one", x=x) for x in (X, X.repeat(2, 1))]
            wait_until(lambda: 'queue_length{pipeline="one"} 2' in server.http.get("/metrics").text)
            status = pool.submit(server.stop)
            wait_until(lambda: port_is_closed(server))
        assert torch.equal(torch.cat([each.result()["y"] for each in answers]), 2 * X.repeat(3, 1))
        assert status.result() == 0
        assert_all_end(descendants)
        assert "Traceback" not in server.log
        assert "secret" not in server.log


def test_an_idle_client_over_tls_does_not_hold_up_a_stop(certificate):
    trust = ssl.create_default_context(cafile=certificate[0])
    flags = ["--ssl-certfile", certificate[0], "--ssl-keyfile", certificate[1]]
    with Server(*flags, "--in-process", tls=trust) as server:
        assert server.http.get("/healthz").status_code == 200  # and the connection stays open
        server.process.terminate()
        assert server.process.wait(25) == 0  # the event loop itself gives up on TLS after 30 s


@pytest.mark.slow
def test_a_request_past_the_deadline_gives_504_and_the_next_one_works(tmp_path):
    gate = GateControl(tmp_path)
    with Server("--allow-import", ALLOWED, env={"HETERO_DEADLINE": "3"}) as server:
        server.create(one_module("ReLU", modules=[gate.module], batching={}))
        run = partial(server.http.post, "/v1/pipelines/one/run", json={"inputs": {"x": [[1]]}})
        with gate.closed():
            assert_error(run(), 504, "3 s")
        wait_until(lambda: run().json() == {"outputs": {"y": [[2]]}})


def test_a_port_in_use_is_one_line_and_status_2():
    server = Server()
    with socket.create_server(("127.0.0.1", server.port)):
        assert server.launch().process.wait(120) == 2
    (line,) = server.log.splitlines()
    assert "--port" in line
