"""Converting in pieces must give what converting at once does. Pieces are made tiny here."""

import json
from unittest.mock import patch

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetero.api.codecs import json_tensors
from hetero.data import conform, dump_json
from hetero.errors import InputError
from hetero.spec import InputSpec

FLOATS = InputSpec(dtype="float32")
shapes = st.lists(st.integers(0, 4), max_size=4)
elements = st.integers(-99, 99) | st.sampled_from(["NaN", 0.5, True, None, "a,b", "[", {"k": [1]}])


@pytest.fixture(autouse=True, scope="module")
def tiny_pieces():
    with patch.multiple(json_tensors, PIECE_BYTES=40, PIECE_ELEMENTS=5):
        yield


def decode(value, declared=FLOATS, indent=None):
    raw = msgspec.Raw(json.dumps(value, indent=indent).encode())
    return json_tensors.tensor_from_json("x", declared, raw, max_depth=32)


def outcome(function, *arguments):
    try:
        tensor = function(*arguments)
    except InputError:
        return "refused"
    return tensor.shape, tensor.nan_to_num(-1000).tolist()


def count_up(shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


@settings(deadline=None, derandomize=True, max_examples=200)
@given(shapes, st.sampled_from([None, 1]))
def test_any_shape_decodes(shape, indent):
    value = count_up(shape).tolist()
    assert outcome(decode, value, FLOATS, indent) == outcome(conform, "x", FLOATS, value)


@settings(deadline=None, derandomize=True, max_examples=500)
@given(shapes.filter(lambda shape: shape and all(shape)), st.data())
def test_an_array_with_one_change_is_judged_as_a_small_one_would_be(shape, data):
    value = place = count_up(shape).tolist()
    for _ in range(data.draw(st.integers(0, len(shape) - 1))):
        place = data.draw(st.sampled_from(place))
    index = data.draw(st.integers(0, len(place) - 1))
    place[index : index + 1] = data.draw(st.lists(st.recursive(elements, st.lists, max_leaves=3)))
    assert outcome(decode, value) == outcome(conform, "x", FLOATS, value)


def test_a_bad_element_is_named_by_its_place_in_the_whole():
    value = [[1] * 5 for _ in range(20)]
    value[17][3] = 257
    with pytest.raises(InputError, match=r"'x'\[17\]\[3\]: 257 (?!257)"):
        decode(value, InputSpec(dtype="uint8"))


@settings(deadline=None, derandomize=True, max_examples=200)
@given(shapes)
def test_any_shape_encodes(shape):
    tensor = count_up(shape).log()
    value = {"a": tensor, "b": (tensor, None, {"c": "text" * 20}), "d": []}
    assert json_tensors.encode_json(value) == dump_json(value)


def test_an_empty_tensor_with_many_rows_is_not_small():
    assert json_tensors.result_bytes({"x": torch.empty(10**12, 0)}) == 4 * 10**12
