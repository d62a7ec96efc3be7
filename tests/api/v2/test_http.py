"""The answers themselves: the protocol's schemas, and what bad input gets."""

import gzip
import zlib

import pytest

from tests.api.support import one_module
from tests.api.v2.bodies import HEADER_LENGTH, binary_tensor, request, tensor

INFER = "/v2/models/linear/infer"
GOOD = request(tensor())
BINARY_HEADER = request(binary_tensor(32))


def plain(*inputs, **fields):
    return request(*inputs, **fields), {}


def framed(entry, data):
    return request(entry) + data, {HEADER_LENGTH: str(len(request(entry)))}


def with_length(length):
    return BINARY_HEADER + bytes(32), {HEADER_LENGTH: str(length)}


def texts(data, count=1):
    return framed(binary_tensor(len(data), datatype="BYTES", shape=[count]), data)


BAD_REQUESTS = {
    "no body": ((b"", {}), 400, "not valid JSON"),
    "not UTF-8": ((b'{"id": "\xff", "inputs": []}', {}), 400, "not valid JSON"),
    "no inputs key": ((b"{}", {}), 422, "inputs"),
    "length past the body": (with_length(10_000), 400, "10,000"),
    "length short": (with_length(len(BINARY_HEADER) - 1), 400, HEADER_LENGTH),
    "length long": (with_length(len(BINARY_HEADER) + 1), 400, HEADER_LENGTH),
    "length zero": (with_length(0), 400, HEADER_LENGTH),
    "length negative": (with_length(-1), 400, "'-1'"),
    "length in words": (with_length("ten"), 400, "'ten'"),
    "length left out": ((BINARY_HEADER, {}), 400, HEADER_LENGTH),
    "length left out, with data": ((BINARY_HEADER + bytes(32), {}), 400, HEADER_LENGTH),
    "too few bytes": (framed(binary_tensor(32), bytes(31)), 400, "31 follow"),
    "too many bytes": (framed(binary_tensor(32), bytes(33)), 400, "33 follow"),
    "negative size": (framed(binary_tensor(-1), b""), 422, "binary_data_size"),
    "shape against bytes": (framed(binary_tensor(28), bytes(28)), 422, "FP32 needs 32"),
    "shape against flat data": (plain(tensor(data=[1, 2, 3])), 422, "[3]"),
    "shape against nested data": (plain(tensor(data=[[1, 2]] * 4)), 422, "[4, 2]"),
    "shape against the spec": (plain(tensor(shape=[4, 2])), 422, "[-1, 4]"),
    "negative shape": (plain(tensor(shape=[-2, -4])), 422, "shape"),
    "empty but vast": (plain(tensor(shape=[0, 2**62, 4], data=[])), 422, "no request could"),
    "too many axes": (plain(tensor(shape=[1] * 100, data=[1])), 413, "dimensions"),
    "ragged": (plain(tensor(data=[[1, 2, 3, 4], [5]])), 422, "'x'"),
    "no data": (plain(tensor(data=None)), 422, "exactly one"),
    "data twice": (framed(binary_tensor(32) | tensor(), bytes(32)), 422, "exactly one"),
    "unknown datatype": (plain(tensor(datatype="FP33")), 422, "did you mean 'FP32'"),
    "out of range": (plain(tensor(datatype="UINT8", data=[257] * 8)), 422, "257"),
    "a fraction": (plain(tensor(datatype="INT64", data=[1.5] * 8)), 422, "1.5"),
    "BF16 in JSON": (plain(tensor(datatype="BF16")), 422, "binary data"),
    "unknown input": (plain(tensor(name="xx")), 422, "did you mean 'x'"),
    "missing input": (plain(), 422, "missing"),
    "repeated input": (plain(tensor(), tensor()), 422, "twice"),
    "unknown output": (plain(tensor(), outputs=[{"name": "z"}]), 422, "'z'"),
    "unknown part": (plain(tensor(), outputs=[{"name": "y.0"}]), 422, "'y.0'"),
    "texts for numbers": (texts(b"\1\0\0\0a"), 422, "'x'"),
    "text past its end": (texts(b"\xff\xff\xff\xffa"), 422, "uint32"),
    "too few texts": (texts(b"\1\0\0\0a", count=2), 422, "2 texts"),
    "text not UTF-8": (texts(b"\1\0\0\0\xff"), 422, "UTF-8"),
    "shared memory": (
        plain(
            tensor(data=None, parameters={"shared_memory_region": "r", "shared_memory_offset": 8})
        ),
        422,
        "shared memory",
    ),
    "classification": (
        plain(tensor(), outputs=[{"name": "y", "parameters": {"classification": 2}}]),
        422,
        "classification",
    ),
    "sequence": (plain(tensor(), parameters={"sequence_start": True}), 422, "sequence_start"),
    "unknown key": (plain(tensor(), output=[{"name": "y"}]), 422, "did you mean 'outputs'"),
    "another model": (plain(tensor(), model_name="echo"), 422, "model_name is 'echo'"),
    "another version": (plain(tensor(), model_version="2"), 422, "model_version is '2'"),
    "unknown key of an input": (plain(tensor(scale=2)), 422, "`scale`"),
    "unknown parameter of an input": (plain(tensor(parameters={"scale": 2})), 422, "leave it out"),
    "unknown parameter of an output": (
        plain(tensor(), outputs=[{"name": "y", "parameters": {"top_k": 2}}]),
        422,
        "`top_k`",
    ),
    "not gzip": ((GOOD, {"Content-Encoding": "gzip"}), 400, "gzip"),
    "gzip cut short": ((gzip.compress(GOOD)[:-5], {"Content-Encoding": "gzip"}), 400, "gzip"),
    "deflate cut short": ((zlib.compress(GOOD)[:9], {"Content-Encoding": "deflate"}), 400, "defl"),
    "unknown encoding": ((GOOD, {"Content-Encoding": "br"}), 400, "'br'"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_bad_input_gets_the_protocols_error_and_harms_nothing(server, case):
    (body, headers), status, words = BAD_REQUESTS[case]
    response = server.http.post(INFER, content=body, headers=headers)
    assert (response.status_code, list(response.json())) == (status, ["error"])
    assert words in response.json()["error"]
    assert server.http.post(INFER, content=GOOD).status_code == 200


@pytest.mark.parametrize("model", ["absent", "linear/versions/2"])
@pytest.mark.parametrize("route", ["", "/ready", "/config", "/stats", "/infer"])
def test_an_unknown_model_or_version(server, model, route):
    method = "POST" if route == "/infer" else "GET"
    response = server.http.request(method, f"/v2/models/{model}{route}", content=GOOD)
    assert (response.status_code, list(response.json())) == (404, ["error"])


def test_a_bfloat16_output_is_refused_as_json(server):
    body = request(tensor(name="BF16"), outputs=[{"name": "BF16_out"}])
    response = server.http.post("/v2/models/echo/infer", content=body)
    assert response.status_code == 422
    assert "binary data" in response.json()["error"]


def test_the_defaults_of_a_sequence_mean_none(server):
    parameters = {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
    assert server.http.post(INFER, content=request(tensor(), parameters=parameters)).is_success


def test_the_body_may_repeat_the_paths_model(server):
    body = request(tensor(), model_name="linear", model_version="1")
    assert server.http.post(INFER, content=body).is_success


def test_a_pipeline_named_stats_has_metadata_and_hides_no_statistics(server, triton):
    server.create(one_module("ReLU", name="stats"))
    try:
        assert triton.get_model_metadata("stats")["inputs"][0]["name"] == "x"
        names = {model["name"] for model in triton.get_inference_statistics()["model_stats"]}
        assert {"stats", "linear"} <= names
    finally:
        server.http.delete("/v1/pipelines/stats")


def test_flat_and_nested_data_are_the_same(server):
    nested = request(tensor(data=[[0, 1, 2, 3], [4, 5, 6, 7]]))
    answer = server.http.post(INFER, content=nested).json()
    assert answer == server.http.post(INFER, content=GOOD).json()
    assert len(answer["outputs"][0]["data"]) == 6


@pytest.mark.parametrize(
    ("accepted", "used"),
    [("identity", None), ("br, gzip", "gzip"), ("gzip;q=0, deflate;q=0.5", "deflate")],
)
def test_the_answer_is_compressed_as_asked(server, accepted, used):
    response = server.http.post(INFER, content=GOOD, headers={"Accept-Encoding": accepted})
    assert response.headers.get("Content-Encoding") == used
    assert response.json()["model_name"] == "linear"


@pytest.mark.parametrize(
    ("path", "body", "schema"),
    [
        ("/v2", None, "metadata_server_response"),
        ("/v2/", None, "metadata_server_response"),
        ("/v2/models/linear", None, "metadata_model_response"),
        ("/v2/models/echo/versions/1", None, "metadata_model_response"),
        ("/v2/models/absent", None, "metadata_model_error_response"),
        (INFER, request(tensor(data=["NaN"] * 8), id="7"), "inference_response"),
        (INFER, b"{", "inference_error_response"),
    ],
)
def test_answers_fit_the_published_schemas(server, validate, path, body, schema):
    response = server.http.request("POST" if body else "GET", path, content=body)
    assert response.is_success != ("error" in schema)
    validate(response.json(), schema)


def test_with_no_token_the_status_page_lists_the_models_without_a_script(server):
    assert "<h2>linear</h2>" in server.http.get("/").text
