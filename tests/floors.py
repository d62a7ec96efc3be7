"""A short tour of the product, which scripts/check-floors runs on the oldest dependencies allowed.

It is a program, since that environment has no pytest.
"""

import gzip
import json
import socket
import subprocess
import sys
import tempfile

import torch

import hetero
from hetero.data import conform
from hetero.data.safetensors_bytes import pack_tensors, unpack_tensors
from hetero.errors import InputError
from hetero.spec import InputSpec
from hetero.spec.fields import INPUT_DTYPES
from tests.server import ROOT, Server

SPEC = "examples/digits.yaml"
PIXELS = torch.ones(3, 64)


def command(*arguments, status=0):
    line = [sys.executable, "-m", "hetero", *arguments]
    finished = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=300)
    output = finished.stdout + finished.stderr
    assert finished.returncode == status and "Traceback" not in output, output
    return finished.stdout


def try_commands():
    assert "--deadline" in command("serve", "--help")
    command("plan", status=2)
    assert "encoded" in command("plan", SPEC)
    answer = json.loads(command("run", SPEC, "--data", "examples/digits.csv"))
    assert answer["outputs"].keys() == {"error", "sparsity"}


def try_every_type_in_safetensors():
    names = set(INPUT_DTYPES) - {"string", "bytes", "messages", "complex128"}  # the format lacks
    tensors = {name: torch.ones(2).to(getattr(torch, name)) for name in names}
    tensors["empty"] = torch.ones(0, 4)
    torch.testing.assert_close(unpack_tensors(pack_tensors(tensors)), tensors)


def try_a_number_that_does_not_fit():
    try:
        tensor = conform("x", InputSpec(dtype="uint64"), [-1])
    except InputError:
        return
    raise AssertionError(f"-1 became {tensor}")


def try_computing(server, client):
    expected = {name: value.item() for name, value in client.run("digits", pixels=PIXELS).items()}
    body = json.dumps({"inputs": {"pixels": PIXELS.tolist()}}).encode()
    for content, headers in [
        (gzip.compress(body), {"Content-Encoding": "gzip"}),
        *[(body, {})] * 2,
    ]:
        answer = server.http.post("/v1/pipelines/digits/run", content=content, headers=headers)
        torch.testing.assert_close(answer.json()["outputs"], expected)
    large = {"inputs": {"pixels": [[1.0] * 64] * 3000}, "gradients": {"of": "error"}}
    assert server.http.post("/v1/pipelines/digits/run", json=large).status_code == 422
    large["gradients"]["wrt"] = ["pixels"]
    answer = server.http.post("/v1/pipelines/digits/run", json=large).json()
    assert len(answer["gradients"]["pixels"]) == 3000
    entry = {"name": "pixels", "datatype": "FP32", "shape": [3, 64], "data": PIXELS.tolist()}
    assert server.http.post("/v2/models/digits/infer", json={"inputs": [entry]}).json()["outputs"]


def try_weights(client):
    before = client.state_dict("digits")
    assert client.train("digits", {"pixels": PIXELS})["step"] == 1
    client.load_state_dict("digits", before)
    torch.testing.assert_close(client.state_dict("digits"), before)


def try_pages(server):
    assert 'hetero_pipeline_ready{pipeline="digits"} 1' in server.http.get("/metrics").text
    for path in (
        "/",
        "/docs",
        "/openapi.json",
        "/static/swagger-ui-bundle.js",
        "/v2/models/digits",
    ):
        server.http.get(path).raise_for_status()


def try_connections(server):
    """They build on uvicorn's own, of which much is not promised to last."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        request = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
        connection.sendall(request * 3 + request[:20])
        answers = connection.makefile("rb").read()
    assert (answers.count(b"HTTP/1.1 200"), answers.count(b"HTTP/1.1 408")) == (3, 1)


def main():
    try_every_type_in_safetensors()
    try_a_number_that_does_not_fit()
    try_commands()
    environment = {"HETERO_ALLOW_HOST": "one,two", "HETERO_DEADLINE": "10"}
    with (
        tempfile.TemporaryDirectory() as state,
        Server(SPEC, "--state-dir", state, env=environment) as server,
        hetero.Client(server.url, trust_env=False) as client,
    ):
        assert client.plan(ROOT / SPEC)["workers"]
        try_computing(server, client)
        try_weights(client)
        try_pages(server)
        try_connections(server)
        assert server.stop() == 0 and "Traceback" not in server.log, server.log
    print("The lowest versions work.")


if __name__ == "__main__":
    main()
