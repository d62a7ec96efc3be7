"""A CPU → GPU → CPU pipeline against plain PyTorch.

Each test also runs with the GPU worker on the CPU, so that the tests themselves are known to work.
"""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero

WIDTH = 256
ROWS = 300  # enough for the activations to go through the staging buffers


@pytest.fixture(scope="module")
def pipeline(ray_cluster, device):
    square = {"in_features": WIDTH, "out_features": WIDTH}
    table = {"num_embeddings": 10, "embedding_dim": WIDTH}
    far = {"device": device, "worker": "far"}
    spec = {
        "name": "there-and-back",
        "inputs": {"x": {"dtype": "float32", "shape": [-1, WIDTH]}, "ids": {"dtype": "int64"}},
        "modules": [
            {"name": "first", "type": "Linear", "args": square, "inputs": ["x"], "device": "cpu"},
            {"name": "table", "type": "Embedding", "args": table, "inputs": ["ids"], **far},
            {"name": "sum", "type": "Add", "inputs": ["first", "table"], **far},
            {"name": "middle", "type": "Linear", "args": square},
            {"name": "cost", "type": "L1Cost"},
            {
                "name": "last",
                "type": "Linear",
                "args": square,
                "inputs": ["middle"],
                "device": "cpu",
            },
            {"name": "brief", "type": "L1Cost", "inputs": ["x"], "dtype": "bfloat16", **far},
            {"name": "rounded", "type": "Cast", "args": {"to": "bfloat16"}, "inputs": ["x"], **far},
        ],
        "outputs": ["last", "cost", "brief", "rounded"],
    }
    with hetero.Pipeline(spec) as started:
        yield started


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return {"x": torch.randn(ROWS, WIDTH, requires_grad=True), "ids": torch.randint(10, (ROWS,))}


def test_the_worker_is_an_actor_of_its_own_on_its_device(pipeline, device):
    workers = {worker["name"]: worker for worker in pipeline.workers()}
    assert workers["far"]["device"].startswith(device) and workers["cpu"]["device"] == "cpu"
    assert workers["far"]["pid"] != workers["cpu"]["pid"]


def test_outputs_and_every_gradient(pipeline, inputs):
    plain = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in ("first", "middle", "last")})
    plain["table"] = nn.Embedding(10, WIDTH)
    plain.load_state_dict(pipeline.state_dict())
    x = inputs["x"].detach().requires_grad_()
    middle = plain.middle(plain.first(x) + plain.table(inputs["ids"]))
    expected = {"last": plain.last(middle), "cost": middle.abs().sum()}

    pipeline.zero_grad()
    actual = pipeline(**inputs)
    for outputs in (actual, expected):
        # Rounding may turn the sign of a value near zero, so the cost has a small share.
        (outputs["last"].square().mean() * ROWS + 1e-6 * outputs["cost"]).backward()

    tolerance = {"rtol": 1e-4, "atol": 2e-5}
    assert_close({name: actual[name] for name in expected}, expected, **tolerance)
    assert_close(inputs["x"].grad, x.grad, **tolerance)
    gradients = {name: weight.grad for name, weight in plain.named_parameters()}
    assert_close(pipeline.gradients(), gradients, **tolerance)


def test_bfloat16(pipeline, inputs):
    x = inputs["x"]
    outputs = pipeline(**inputs)
    (2 * outputs["brief"]).backward()
    assert_close(outputs["rounded"], x.bfloat16(), rtol=0, atol=0)
    assert_close(outputs["brief"], x.bfloat16().double().abs().sum().float())
    assert torch.equal(x.grad, 2 * x.sign())


def test_an_id_out_of_range_fails_alone(pipeline, inputs):
    """On a GPU it spoils the CUDA context, so the worker is replaced, with the weights it had."""
    with torch.no_grad():
        before = pipeline(**inputs)["last"]
        with pytest.raises(hetero.HeteroError, match="'table'"):
            pipeline(**inputs | {"ids": torch.full((ROWS,), 10)})
        assert_close(pipeline(**inputs)["last"], before)
