"""The short way from JSON and back agrees with the general one, or leaves the request to it."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetero.api.messages import RUN_READER
from hetero.data import dump_json
from hetero.service.json_rows import JsonRows
from hetero.service.merging import as_tensors
from hetero.service.settings import Settings
from hetero.spec import load_spec
from hetero.wire.values import Block


def spec_of(**inputs):
    modules = [{"name": "y", "type": "Add", "inputs": [*inputs, *inputs]}]
    return load_spec({"name": "rows", "inputs": inputs, "modules": modules})


SPEC = spec_of(a={"dtype": "float32", "shape": [-1, 2]}, b={"dtype": "uint8", "shape": [-1, 1]})
ROWS = JsonRows(SPEC, Settings())
ELEMENTS = st.one_of(
    st.integers(-1, 256),
    st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from([True, None, "NaN", "", 2**70, [], {}]),
)


def body(**inputs):
    return json.dumps({"inputs": inputs}).encode()


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    a=st.lists(st.lists(ELEMENTS, min_size=2, max_size=2), max_size=2),
    b=st.lists(st.lists(st.integers(0, 255) | ELEMENTS, min_size=1, max_size=1), max_size=2),
)
def test_what_it_reads_is_what_the_application_reads(a, b):
    if (found := ROWS.read(body(b=b, a=a))) is not None:
        counts, elements = found
        assert counts == (len(a), len(b))
        _, expected = RUN_READER.read_json(body(a=a, b=b), SPEC, 32)
        torch.testing.assert_close(as_tensors(ROWS.merge([elements])), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "text",
    [
        body(a=[[1, 2]]),
        body(a=[[1, 2]], b=[[1]], c=[[1]]),
        body(a=[[1, 2], [3]], b=[[1]]),
        body(a=[1, 2], b=[[1]]),
        body(a=[], b=[]),
        body(a={"12": 0}, b=[[1]]),
        body(a="1", b=[[1]]),
        body(a=1, b=[[1]]),
        body(a=[[1e39, 0]], b=[[1]]),
        body(a=[[1, 2]], b=[[256]]),
        body(a=[[1, 2]], b=[[1]])[:-1] + b', "outputs": ["y"]}',
        *(b"[]", b"1", b'{"inputs": []}', b'{"inputs": "a"}', b"\xff", b"[" * 5000),
    ],
)
def test_any_other_body_is_left_alone(text):
    assert ROWS.read(text) is None


def test_requests_merge_in_order():
    texts = body(a=[[1, 2]], b=[[7]]), body(a=[[3, 4], [5, 6]], b=[[8], [9]])
    merged = as_tensors(ROWS.merge([ROWS.read(text)[1] for text in texts]))
    assert merged["a"].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert merged["b"].tolist() == [[7], [8], [9]]


def block_of(tensor):
    data = bytes(tensor.flatten().view(torch.uint8).tolist())
    return Block(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


@pytest.mark.parametrize("carry", [block_of, torch.clone])
@pytest.mark.parametrize(
    "output",
    [
        torch.tensor([0.1, 0.2, 0.3]),
        torch.arange(12).view(3, 2, 2),
        torch.tensor([[True], [False], [True]]),
        torch.tensor([0.1, 0.2, 0.3], dtype=torch.bfloat16),
        torch.tensor([1, math.nan, -math.inf]),
        torch.ones(3, 6000),
    ],
)
def test_each_answer_is_that_of_its_own_rows(output, carry):
    shares = ROWS.split({"y": carry(output), "z": torch.arange(3)}, [1, 2])
    for share, rows in zip(shares, (slice(0, 1), slice(1, 3)), strict=True):
        answer = share if isinstance(share, bytes) else dump_json({"outputs": share})
        assert answer == dump_json({"outputs": {"y": output[rows], "z": torch.arange(3)[rows]}})


@pytest.mark.parametrize("output", [torch.tensor(1.0), torch.ones(2, 3)])
def test_an_output_without_those_rows_is_given_only_to_a_lone_request(output):
    assert ROWS.split({"y": block_of(output)}, [1, 2]) is None
    assert torch.equal(ROWS.split({"y": block_of(output)}, [3])[0]["y"], output)


@pytest.mark.parametrize(
    "declared",
    [{}, {"shape": [-1, -1]}, {"shape": [-1, 2, 2]}, {"shape": [-1, 2], "dtype": "float16"}],
)
def test_it_suits_only_matrices_of_a_declared_width(declared):
    assert JsonRows.suits(SPEC) and not JsonRows.suits(spec_of(x=declared))
