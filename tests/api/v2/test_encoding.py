"""Results that no pipeline of the other tests gives."""

import json
from dataclasses import dataclass

import msgspec
import pytest
import torch

from hetero.api.v2.encoding import encode_response, outputs_to_compute
from hetero.api.v2.messages import RequestHeader
from hetero.errors import InputError


@dataclass
class Result:
    scores: tuple
    label: str
    attention: None = None


def asking_for(*names, binary=False):
    outputs = [{"name": name, "parameters": {"binary_data": binary}} for name in names]
    return msgspec.convert({"inputs": [], "outputs": outputs}, RequestHeader)


def encoded(outputs, *names):
    answer, _ = encode_response("m", asking_for(*names), outputs)
    return {
        entry["name"]: (entry["datatype"], entry["shape"], entry["data"])
        for entry in json.loads(answer)["outputs"]
    }


def test_nested_values_become_one_tensor_each():
    assert encoded({"y": Result((torch.eye(2).to_sparse(), 0.1, 3), "cat")}) == {
        "y.scores.0": ("FP32", [2, 2], [1, 0, 0, 1]),
        "y.scores.1": ("FP64", [], [0.1]),
        "y.scores.2": ("INT64", [], [3]),
        "y.label": ("BYTES", [1], ["cat"]),
    }


def test_a_name_that_only_begins_alike_is_another_output():
    assert list(encoded({"y": 1, "yy": 2}, "y")) == ["y"]
    assert outputs_to_compute(asking_for("yy", "y.0", "z.1.a"), ["y", "z.1"]) == ["yy", "y", "z.1"]


@pytest.mark.parametrize(
    "tensor", [torch.arange(6.0).view(2, 3).T, torch.tensor(7.0).expand(3), torch.arange(9.0)[4::8]]
)
def test_binary_data_is_row_major_whatever_the_strides(tensor):
    _, (data,) = encode_response("m", asking_for("y", binary=True), {"y": tensor})
    assert bytes(data) == tensor.numpy().tobytes(order="C")


@pytest.mark.parametrize("value", [torch.ones(1, dtype=torch.complex64), object()])
def test_a_value_with_no_datatype_is_refused_by_name(value):
    with pytest.raises(InputError, match=r"output 'y\.0'.*no datatype"):
        encoded({"y": (value,)})
