"""The decoder alone, and a seeded fuzz of it."""

import json
import math
import random
from collections import Counter

import pytest
import torch

from hetero.api.v2.binary import texts_to_bytes
from hetero.api.v2.datatypes import DTYPE_BY_DATATYPE, SPEC_NAME_BY_DATATYPE
from hetero.api.v2.decoding import decode_request
from hetero.api.v2.encoding import encode_response
from hetero.errors import UserError
from tests.api.v2.bodies import HEADER_LENGTH, binary_tensor, request

MAX_DEPTH = 32
ODD_VALUES = [
    *(None, True, -1, 0, 1, 3, 2**31, 2**63 - 1, 2**64, 1.5, math.nan, math.inf),
    *("", "NaN", "\ud800", "BYTES", "BOOL", "FP64", "UINT64"),
    *([], [[]], {}, [0, 2**62], [2**32, 2**32], [1] * 70, [["a"], "b"], [1, [2]], [2**70]),
]


def random_request(chance):
    entries, data = [], b""
    for name in chance.sample(list(SPEC_NAME_BY_DATATYPE), chance.randint(1, 3)):
        rank = 1 if name == "BYTES" else chance.randint(0, 3)
        shape = [chance.randint(0, 3) for _ in range(rank)]
        entry, count = {"name": name, "datatype": name, "shape": shape}, math.prod(shape)
        if name == "BYTES":
            values = ["é" * chance.randint(0, 3) for _ in range(count)]
            raw = bytes(texts_to_bytes(values))
        else:
            values = [True if name == "BOOL" else 1] * count
            raw = chance.randbytes(count * DTYPE_BY_DATATYPE[name].itemsize)
        if name == "BF16" or chance.random() < 0.7:
            entry["parameters"] = {"binary_data_size": len(raw)}
            data += raw
        else:
            entry["data"] = values
        entries.append(entry)
    outputs = [{"name": f"{entry['name']}_out"} for entry in entries]
    parameters = {"binary_data_output": True}
    return {"inputs": entries, "outputs": outputs, "parameters": parameters}, data


def spoil_a_field(chance, node):
    key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if node[key] and isinstance(node[key], dict | list) and chance.random() < 0.85:
        spoil_a_field(chance, node[key])
    else:
        node[key] = chance.choice(ODD_VALUES)


def spoilt_request(chance):
    """A good request with one thing changed: a field, a run of bytes, or the length header."""
    document, data = random_request(chance)
    kind = chance.choice(["field", "field", "bytes", "data", "length"])
    if kind == "field":
        spoil_a_field(chance, document)
    header = json.dumps(document).encode()
    body, length = bytearray(header + data), len(header)
    if kind == "length":
        length = max(0, length + chance.randint(-8, 8))
    elif kind != "field":
        start = chance.randint(length if kind == "data" else 0, len(body))
        body[start : start + chance.randint(0, 4)] = chance.randbytes(chance.randint(0, 4))
    return body, length


def test_random_good_requests_come_back_unchanged():
    chance = random.Random(0)
    for _ in range(1000):
        document, data = random_request(chance)
        for entry, output in zip(document["inputs"], document["outputs"], strict=True):
            output["parameters"] = {"binary_data": "data" not in entry}
        text = json.dumps(document).encode()
        header, inputs = decode_request(memoryview(bytearray(text + data)), len(text), MAX_DEPTH)
        answer, parts = encode_response("m", header, {f"{n}_out": v for n, v in inputs.items()})
        expected = [entry | {"name": f"{entry['name']}_out"} for entry in document["inputs"]]
        assert json.loads(answer)["outputs"] == expected
        if "BOOL" not in inputs:  # any byte but 0 comes back as 1
            assert b"".join(parts) == data


@pytest.mark.parametrize("seed", range(4))
def test_spoilt_requests_are_decoded_or_refused(seed):
    chance, outcomes = random.Random(seed), Counter()
    for _ in range(2500):
        body, length = spoilt_request(chance)
        try:
            header, inputs = decode_request(memoryview(body), length, MAX_DEPTH)
        except UserError:
            outcomes["refused"] += 1
            continue
        outcomes["decoded"] += 1
        for entry in header.inputs:
            value = inputs[entry.name]
            size = len(value) if isinstance(value, list) else value.numel()
            assert size == math.prod(entry.shape)
    assert min(outcomes["refused"], outcomes["decoded"]) > 200


def test_spoilt_requests_never_fail_the_server(server):
    chance, statuses = random.Random(0), Counter()
    for _ in range(600):
        body, length = spoilt_request(chance)
        response = server.http.post(
            "/v2/models/echo/infer", content=bytes(body), headers={HEADER_LENGTH: str(length)}
        )
        assert response.status_code in (200, 400, 413, 422), (body, response.text)
        statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400], statuses[422]) > 20


@pytest.mark.parametrize("misalignment", range(4))
def test_a_tensor_is_copied_only_if_it_is_misaligned(misalignment):
    values = torch.arange(8.0).view(2, 4)
    header = request(binary_tensor(32)).ljust(256 + misalignment)
    body = bytearray(header + values.numpy().tobytes())
    x = decode_request(memoryview(body), len(header), MAX_DEPTH)[1]["x"]
    assert torch.equal(x, values)
    assert x.data_ptr() % 4 == 0
    body[-32:] = bytes(32)
    assert bool(x.any()) == bool(misalignment)


def test_a_null_in_a_long_list_of_files_is_refused():
    data = ["YWJj"] * 20_000 + [None]
    body = request({"name": "f", "datatype": "BYTES", "shape": [len(data)], "data": data})
    with pytest.raises(UserError, match=r"\[20000\].*base64"):
        decode_request(memoryview(body), None, MAX_DEPTH, files=["f"])


def test_any_byte_but_zero_is_true():
    header = request(binary_tensor(3, datatype="BOOL", shape=[3]))
    _, inputs = decode_request(memoryview(bytearray(header + b"\0\1\7")), len(header), MAX_DEPTH)
    assert inputs["x"].view(torch.uint8).tolist() == [0, 1, 1]


def test_bare_non_finite_numbers_are_read_and_texts_are_left_alone():
    texts = ["NaN", '\\" -Infinity']
    body = request(
        {"name": "t", "datatype": "BYTES", "shape": [2], "data": texts},
        {"name": "x", "datatype": "FP32", "shape": [3], "data": [-1, -math.inf, math.nan]},
    )
    _, inputs = decode_request(memoryview(body), None, MAX_DEPTH)
    assert inputs["t"] == texts
    assert str(inputs["x"].tolist()) == "[-1.0, -inf, nan]"
