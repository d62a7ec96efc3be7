"""A wrong body is refused without taking many times its size, under /v1 and /v2."""

import json
import re
import struct
from pathlib import Path

import pytest
import safetensors.torch
import torch

import hetero
from tests.api.v2.bodies import HEADER_LENGTH, binary_tensor, request, tensor

RUN, INFER = "/v1/pipelines/echo/run", "/v2/models/echo/infer"
WEIGHTS = "/v1/pipelines/linear/weights"
SAFETENSORS = {"Content-Type": "application/x-safetensors"}
SIZE = 8 << 20
MOST_TIMES = 7


def many(item, size=SIZE):
    return item * (size // len(item))


def text_input(value):
    return RUN, b'{"inputs": {"BYTES": %b}}' % value, {}


def number_input(value):
    return RUN, b'{"inputs": {"FP32": %b}}' % value, {}


def option(member):
    return RUN, b'{"inputs": {"FP32": 1}, %b}' % member, {}


def entry(**changes):
    """Of /v2. The values are JSON already."""
    fields = {"name": b'"BYTES"', "datatype": b'"BYTES"', "shape": b"[1]", "data": b'["a"]'}
    members = (b'"%b":%b' % (key.encode(), value) for key, value in (fields | changes).items())
    return b"{%b}" % b",".join(members)


def entries(*parts, more=b""):
    return INFER, b'{"inputs":[%b]%b}' % (b",".join(parts), more), {}


def binary(data, **changes):
    header = request(binary_tensor(len(data), **changes), outputs=[{"name": "BYTES_out"}])
    return INFER, header + data, {HEADER_LENGTH: str(len(header))}


def with_header(header):
    return struct.pack("<Q", len(header)) + header


def long_shape(size):
    return b'{"FP32":{"dtype":"U8","data_offsets":[0,0],"shape":[%b0]}}' % many(b"1,", size)


SHORT_TEXT = b"\2\0\0\0ab"
CASES = {
    "lists for texts": lambda: text_input(b"[%b[]]" % many(b"[],")),
    "objects for texts": lambda: text_input(b"[%b{}]" % many(b"{},")),
    "numbers for texts": lambda: text_input(b"[%b0]" % many(b"0.5,")),
    "the last text is none": lambda: text_input(b"[%b1]" % many(b'"ab",')),
    "the last row is none": lambda: text_input(b'[%b"ab"]' % many(b'["ab"],')),
    "rows of two texts": lambda: text_input(b'[%b["",""]]' % many(b'["",""],')),
    "texts in an object": lambda: text_input(b'{"a":[%b[]]}' % many(b"[],")),
    "texts with no commas": lambda: text_input(b"[%b]" % many(b'""11')),
    "escapes": lambda: text_input(b'["%b",1]' % many(b"\\n")),
    "nesting": lambda: text_input(many(b"[") + many(b"]")),
    "texts for numbers": lambda: number_input(b'[%b""]' % many(b'"ab",')),
    "objects for numbers": lambda: number_input(b"[%b{}]" % many(b"{},")),
    "ragged numbers": lambda: number_input(b"[%b[]]" % many(b"[1],")),
    "inputs": lambda: (
        RUN,
        b'{"inputs":{%b}}' % b",".join(b'"%x":0' % number for number in range(SIZE // 10)),
        {},
    ),
    "outputs": lambda: option(b'"outputs":[%b""]' % many(b'"ab",')),
    "outputs, then an object": lambda: option(b'"outputs":[%b{}]' % many(b'"ab",')),
    "wrt": lambda: option(b'"gradients":{"of":"a","wrt":[%b{}]}' % many(b'"ab",')),
    "a long name": lambda: option(b'"gradients":{"of":"%b","wrt":["a"]}' % many(b"ab")),
    "a tensor for texts": lambda: (
        RUN,
        safetensors.torch.save({"BYTES": torch.zeros(SIZE, 1, dtype=torch.uint8)}),
        SAFETENSORS,
    ),
    "empty rows for texts": lambda: (
        RUN,
        safetensors.torch.save({"BYTES": torch.zeros(SIZE, 0)}),
        SAFETENSORS,
    ),
    "a safetensors shape": lambda: (RUN, with_header(long_shape(4_000_000)), SAFETENSORS),
    "a shape among weights": lambda: (WEIGHTS, with_header(long_shape(SIZE)), SAFETENSORS),
    "v2 lists for texts": lambda: entries(entry(data=b"[%b[]]" % many(b'["ab"],'))),
    "v2 more texts than shaped": lambda: entries(entry(data=b'[%b""]' % many(b'"ab",'))),
    "v2 texts for numbers": lambda: binary(
        many(SHORT_TEXT), name="FP32", datatype="BYTES", shape=[SIZE // 6]
    ),
    "v2 the last text is cut": lambda: binary(
        many(SHORT_TEXT)[:-1], name="BYTES", datatype="BYTES", shape=[SIZE // 6]
    ),
    "v2 numbers for texts": lambda: binary(
        bytes(SIZE), name="BYTES", datatype="UINT8", shape=[SIZE, 1]
    ),
    "v2 inputs": lambda: entries(many(entry() + b",") + entry()),
    "v2 outputs": lambda: entries(more=b',"outputs":[%b{}]' % many(b'{"name":"ab"},')),
    "v2 shape": lambda: entries(entry(shape=b"[%b1]" % many(b"257,"))),
    "v2 shape, then an object": lambda: entries(entry(shape=b"[%b{}]" % many(b"257,"))),
    "v2 many shapes": lambda: entries(*[entry(shape=b"[%b1]" % many(b"257,", 60_000))] * 140),
    "v2 datatype": lambda: entries(entry(datatype=b'"%b"' % many(b"ab"))),
    "v2 output's name": lambda: entries(more=b',"outputs":[{"name":"%b"}]' % many(b"ab")),
}


def peak_bytes(process):
    return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) * 1024


@pytest.mark.parametrize("case", CASES)
def test_a_wrong_body_is_refused_cheaply_and_briefly(server, case):
    path, body, headers = CASES[case]()
    process = Path(f"/proc/{server.process.pid}")
    (process / "clear_refs").write_text("5")  # the peak starts again from here
    before = peak_bytes(process)
    method = "PUT" if path == WEIGHTS else "POST"
    response = server.http.request(method, path, content=body, headers=headers)
    assert response.status_code in (400, 413, 422)
    assert len(response.json()["error"]) < 500
    assert peak_bytes(process) - before < MOST_TIMES * SIZE


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("in_rows", [False, True])
def test_a_long_list_of_texts_arrives_whole(server, in_rows, indent):
    texts = [f'{number} é\\"],[' * (number % 3) for number in range(20_001)]
    data = [[text] for text in texts] if in_rows else texts
    body = json.dumps({"inputs": {"BYTES": data}, "outputs": ["BYTES_out"]}, indent=indent)
    assert server.http.post(RUN, content=body).json() == {"outputs": {"BYTES_out": texts}}
    given = tensor(name="BYTES", datatype="BYTES", shape=[len(texts)], data=data)
    body = json.dumps({"inputs": [given], "outputs": [{"name": "BYTES_out"}]}, indent=indent)
    assert server.http.post(INFER, content=body).json()["outputs"][0]["data"] == texts


def test_a_wrong_element_of_a_long_list_is_named(server):
    response = server.http.post(RUN, json={"inputs": {"BYTES": ["text"] * 20_000 + [1, "a"]}})
    assert (response.status_code, response.json()["field"]) == (422, "inputs.BYTES")
    assert "[20000]" in response.json()["error"]


def test_a_null_in_a_long_list_is_an_empty_text(server):
    body = {"inputs": {"BYTES": ["text"] * 20_000 + [None]}, "outputs": ["BYTES_out"]}
    assert server.http.post(RUN, json=body).json()["outputs"]["BYTES_out"][-2:] == ["text", ""]


def test_one_long_text_goes_there_and_back_in_safetensors_metadata(server):
    text = "ab" * (3 << 20)
    with hetero.Client(server.url, trust_env=False) as client:
        assert client.run("echo", BYTES=text, outputs=["BYTES_out"]) == {"BYTES_out": [text]}
