"""Setting long arrays aside changes nothing but how long the GIL is held."""

import json
import random

import msgspec
import pytest

from hetero.api.codecs import json_bodies
from hetero.api.codecs.json_bodies import decode_body, decode_json
from hetero.api.v1.messages import RunBody
from hetero.api.v2.messages import RequestHeader
from hetero.errors import UserError

ROWS = [[1.5, -2, "NaN", True], [3e-7, 4, 5, 6]] * 4
TEXTS = ['a,"b":[', "]}\\", "é", "", "x" * 50] * 2
ENTRY = {"name": "x:[", "shape": [8, 4], "datatype": "FP32"}
BODIES = {
    RunBody: {
        "inputs": {"x": ROWS, "texts": TEXTS, "odd": [*TEXTS, {"a": ROWS}]},
        "outputs": ["y"],
    },
    RequestHeader: {"inputs": [ENTRY | {"data": ROWS}, {"data": TEXTS} | ENTRY], "id": '":[1,'},
}


@pytest.fixture(autouse=True)
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(json_bodies, "PIECE_BYTES", 40)
    monkeypatch.setattr(json_bodies, "LONG_BYTES", 0)


def outcome(decode, body, form):
    """As plain data. An object within a tensor is only ever refused, so its content is left out."""

    def plain(raw):
        return repr(json.loads(bytes(raw) or "0", object_hook=lambda _: "an object"))

    try:
        return msgspec.to_builtins(decode(body, msgspec.json.Decoder(form)), enc_hook=plain)
    except UserError:
        return "refused"


def test_the_parser_is_never_given_a_long_array(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        json_bodies, "decode_json", lambda *call: sizes.append(len(call[0])) or decode_json(*call)
    )
    body = json.dumps({"inputs": {"x": ROWS * 100}}).encode()
    assert outcome(decode_body, body, RunBody)["inputs"]["x"] == repr(ROWS * 100)
    assert max(sizes) < 100


@pytest.mark.parametrize("rest", [b"?", b'5], "y": ?'], ids=["within an array", "after it"])
def test_a_fault_is_told_by_its_place_in_the_body(rest):
    body = b'{"inputs": {"x": [' + b"1.5, " * 100 + rest + b"]}}"
    with pytest.raises(UserError, match=rf"\(byte {body.index(b'?')}\)"):
        decode_body(body, msgspec.json.Decoder(RunBody))


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("form", BODIES)
def test_a_body_whole_or_spoilt_is_read_as_the_parser_reads_it(form, indent):
    rng, whole = random.Random(0), json.dumps(BODIES[form], indent=indent).encode()
    assert outcome(decode_body, whole, form) == outcome(decode_json, whole, form) != "refused"
    refused = 0
    for _ in range(3000):
        body = bytearray(whole)
        for _ in range(rng.randint(1, 2)):
            place = rng.randrange(len(body))
            body[place : place + rng.randint(0, 2)] = rng.choice(
                [b"", *b'[ ] , " { } : \\ 1'.split()]
            )
        expected = outcome(decode_json, body, form)
        assert outcome(decode_body, body, form) == expected, bytes(body)
        refused += expected == "refused"
    assert 1000 < refused < 2900
