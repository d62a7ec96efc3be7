"""A `bytes` input by every way into a server."""

import base64
import json

import numpy as np
import pytest
import tritonclient.http as triton

FILES = [b"\xff\xd8\0 not UTF-8\r\n--", b"", b"{}"]
RUN = "/v1/pipelines/files/run"


def encoded(files):
    return [base64.b64encode(each).decode() for each in files]


@pytest.fixture(scope="module", autouse=True)
def files(rest_server):
    inputs = {"file": {"dtype": "bytes"}, "text": {"dtype": "string"}, "x": {}}
    modules = [{"name": f"same_{name}", "type": "Identity", "inputs": [name]} for name in inputs]
    outputs = [each["name"] for each in modules]
    rest_server.create({"name": "form", "inputs": inputs, "modules": modules, "outputs": outputs})
    lone = {"inputs": {"file": inputs["file"]}, "modules": modules[:1], "batching": {"max_size": 8}}
    rest_server.create({"name": "files", **lone})
    yield
    for name in ("form", "files"):
        rest_server.http.delete(f"/v1/pipelines/{name}")


def test_json_has_base64_and_the_client_has_bytes(http, client):
    large = [bytes(range(256)) * 1000] * 2
    for contents in (FILES, large):
        answer = http.post(RUN, json={"inputs": {"file": encoded(contents)}})
        assert answer.json() == {"outputs": {"same_file": encoded(contents)}}
        assert client.run("files", file=contents) == {"same_file": contents}
    in_lines = base64.encodebytes(large[0]).decode()
    unlabelled = http.post(RUN, content=json.dumps({"inputs": {"file": in_lines}}))
    assert unlabelled.json()["outputs"]["same_file"] == encoded(large[:1])


@pytest.mark.parametrize("text", ["/etc/hosts.txt", "README.md", "http://127.0.0.1:9/a.jpg", "é"])
def test_a_string_is_never_a_path_or_a_url(http, text):
    answer = http.post(RUN, json={"inputs": {"file": [text]}})
    assert answer.status_code == 422 and "not base64" in answer.json()["error"]


@pytest.mark.parametrize("kind", ["image/jpeg", "application/x-www-form-urlencoded", None])
@pytest.mark.parametrize("content", [FILES[0], FILES[2], FILES[0] * 10_000], ids=len)
def test_the_only_input_may_be_the_whole_body(http, kind, content):
    answer = http.post(RUN, content=content, headers={"Content-Type": kind} if kind else {})
    assert answer.json() == {"outputs": {"same_file": encoded([content])}}


@pytest.mark.parametrize("x", [["1", "2.5", "3"], "[1, 2.5, 3]"])
def test_a_form_has_a_field_for_each_input_and_row(http, x):
    uploads = [("file", ("../../etc/passwd", each)) for each in FILES]
    data = {"text": ["né", "", "=1"], "x": x}
    answer = http.post("/v1/pipelines/form/run", files=uploads, data=data)
    expected = {"same_file": encoded(FILES), "same_text": data["text"], "same_x": [1, 2.5, 3]}
    assert answer.json() == {"outputs": expected}
    answer = http.post("/v1/pipelines/form/run?outputs=same_file", files=uploads)
    assert answer.json() == {"outputs": {"same_file": encoded(FILES)}}


def test_a_bad_form_is_refused_with_its_cause(http):
    whole = http.build_request("POST", RUN, files={"file": FILES[0]})
    kind = {"Content-Type": whole.headers["Content-Type"]}
    for arguments, status, words in [
        ({"files": {"fil": b"a"}}, 422, "did you mean 'file'"),
        ({"content": whole.read()[:-30], "headers": kind}, 400, "last boundary"),
        ({"content": b"--other--", "headers": kind}, 400, "not valid multipart"),
        ({"content": b"--", "headers": {"Content-Type": "multipart/form-data"}}, 400, "multipart"),
        ({"files": [("file", b"")] * 10_001}, 413, "10,000 fields"),
    ]:
        answer = http.post(RUN, **arguments)
        assert answer.status_code == status and words in answer.json()["error"], answer.text


def test_v2_takes_bytes_as_binary_or_base64(http, rest_server):
    assert http.get("/v2/models/files").json()["inputs"][0]["datatype"] == "BYTES"
    given = triton.InferInput("file", [3], "BYTES").set_data_from_numpy(np.array(FILES, object))
    with triton.InferenceServerClient(f"127.0.0.1:{rest_server.port}") as client:
        assert client.infer("files", [given]).as_numpy("same_file").tolist() == FILES
    tensor = {"name": "file", "shape": [3], "datatype": "BYTES", "data": encoded(FILES)}
    answer = http.post("/v2/models/files/infer", json={"inputs": [tensor]})
    assert answer.json()["outputs"][0]["data"] == encoded(FILES)
