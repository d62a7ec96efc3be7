import json
import math
import pickle
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from hetero.data import conform, conform_inputs, dump_json, to_jsonable
from hetero.errors import ConversionError, InputError
from hetero.spec import InputSpec, load_spec


def conformed(value, dtype="float32", shape=None):
    return conform("x", InputSpec(dtype=dtype, shape=shape), value)


def test_a_tensor_that_fits_comes_back_as_it_is():
    tensor = torch.ones(2, 3)
    assert conformed(tensor, shape=[-1, 3]) is tensor


def test_a_cast_keeps_autograd():
    tensor = torch.ones(2, dtype=torch.float64, requires_grad=True)
    conformed(tensor).sum().backward()
    assert tensor.grad.tolist() == [1, 1] and tensor.grad.dtype is torch.float64


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (2.5, "float32", 2.5),
        ([[1, 2.5]], "bfloat16", [[1, 2.5]]),
        ([0.1], "float64", [0.1]),
        (["Infinity", "-Infinity"], "float16", [math.inf, -math.inf]),
        ([2**53 + 1, 2.0], "int64", [2**53 + 1, 2]),
        ([2**64 - 1], "uint64", [2**64 - 1]),
        ([0, 255], "uint8", [0, 255]),
        ([True, 0, 1.0], "bool", [True, False, True]),
        ([np.ones(1), torch.zeros(1), (np.float32(2),)], "float32", [[1], [0], [2]]),
        (np.arange(3, dtype=">i4")[::-1], "int64", [2, 1, 0]),
        (np.broadcast_to(np.float32(1), (2,)), "float32", [1, 1]),
        (np.array(3.0), "int8", 3),
        (np.float64(3.0), "float32", 3),
        (torch.tensor([-(2.0**63)]), "int64", [-(2**63)]),
        (torch.tensor([True]), "float32", [1]),
    ],
)
def test_values_arrive_exactly(value, dtype, expected):
    tensor = conformed(value, dtype)
    assert tensor.dtype is getattr(torch, dtype) and tensor.tolist() == expected


def test_no_rows_take_the_declared_width():
    assert conformed([], shape=[-1, 4]).shape == (0, 4)


@pytest.mark.parametrize(
    ("value", "dtype", "pattern"),
    [
        ([[1, 257]], "uint8", r"'x'\[0\]\[1\]: 257 does not fit uint8.*0 to 255"),
        ([1, 1.5], "int64", r"\[1\]: 1\.5 does not fit int64"),
        ([1, 2**63, 1], "int64", r"\[1\]: 9223372036854775808 does not fit"),
        ([-1], "uint64", "does not fit"),
        (["NaN"], "int32", "does not fit"),
        ([2], "bool", "not a bool"),
        ([1e39], "float32", "too large for float32"),
        ([10**400], "float64", "too large"),
        ([70000], "float16", "too large for float16"),
        (torch.tensor([-1], dtype=torch.int8), "uint8", "-1 does not fit"),
        (torch.tensor([200], dtype=torch.uint8), "int8", "200 does not fit"),
        (torch.tensor([2.0**63]), "int64", "does not fit"),
        (torch.tensor([math.nan]), "int64", "does not fit"),
        (torch.tensor([1j]), "float32", "complex"),
        ([[1, 2], [3]], "float32", r"ragged: \[0\] has length 2, but \[1\] has length 1"),
        ([[1], 2], "float32", r"ragged.*\[1\] is a single value"),
        ([1, None], "float32", r"\[1\]: None is not a number"),
        (["1.5"], "float32", "not a number"),
        ({"a": 1}, "float32", "not a number"),
        (json.loads("[" * 70 + "]" * 70), "float32", "nested"),
        (["a", 1], "string", r"\[1\]: 1 is not text"),
        ([["a", "b"]], "string", "flat list"),
    ],
)
def test_values_that_do_not_fit_are_named(value, dtype, pattern):
    with pytest.raises(InputError, match=pattern) as caught:
        conformed(value, dtype)
    assert pickle.loads(pickle.dumps(caught.value)).field == "inputs.x"


def test_a_wrong_shape_is_named():
    with pytest.raises(InputError, match=r"shape \[2, 3\], but the spec declares \[-1, 4\]"):
        conformed(torch.ones(2, 3), shape=[-1, 4])
    with pytest.raises(InputError, match="batch of one"):
        conformed([1, 2, 3, 4], shape=[-1, 4])


@pytest.mark.parametrize("value", ["a", ["a"], [["a"]], np.array(["a"])])
def test_texts_become_a_flat_list(value):
    assert conformed(value, "string", [-1]) == ["a"]


def test_only_needed_inputs_are_required():
    modules = [{"name": "a", "type": "ReLU", "inputs": "pixels"}]
    spec = load_spec({"inputs": {"pixels": {}, "label": {}}, "modules": modules})
    assert list(conform_inputs(spec, {"pixels": [1], "label": "junk"}, {"pixels"})) == ["pixels"]
    with pytest.raises(InputError, match="'label' is missing"):
        conform_inputs(spec, {"pixels": [1]}, {"pixels", "label"})
    with pytest.raises(InputError, match="did you mean 'pixels'"):
        conform_inputs(spec, {"pixel": [1]}, {"pixels"})


@dataclass
class Result:
    score: torch.Tensor


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.tensor(1.5, dtype=torch.bfloat16, requires_grad=True), 1.5),
        (torch.tensor([[math.nan, math.inf, -math.inf, 1]]), [["NaN", "Infinity", "-Infinity", 1]]),
        (torch.tensor(math.nan), "NaN"),
        (torch.empty(0, 4), []),
        (torch.eye(2).to_sparse(), [[1, 0], [0, 1]]),
        (torch.full((300, 2), 0.1).T, torch.full((2, 300), 0.1).tolist()),
        (torch.ones(300, dtype=torch.bool), [True] * 300),
        (torch.full((300,), 2**62 + 1), [2**62 + 1] * 300),
        (torch.tensor([1 + 2j]), [[1, 2]]),
        ({1: namedtuple("Pair", "a b")(None, "text")}, {"1": [None, "text"]}),
        (Result(torch.tensor(2)), {"score": 2}),
    ],
)
def test_results_become_valid_json(value, expected):
    assert json.loads(json.dumps(to_jsonable(value), allow_nan=False)) == expected
    assert json.loads(dump_json(value)) == expected


def test_an_object_with_no_json_form_is_named():
    with pytest.raises(ConversionError, match="set"):
        dump_json({"output": set()})
