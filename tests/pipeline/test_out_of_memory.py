"""Work that a device has no room for is repeated in smaller parts."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import GpuMemoryError
from tests.pipeline.modules import own

SPEC = {
    "inputs": {"x": {"shape": [-1, 2]}},
    "modules": [
        {"name": "y", "type": own("Cramped"), "args": {"in_features": 2, "out_features": 2}},
        {"name": "error", "type": "MSELoss", "inputs": ["y", "x"]},
    ],
    "outputs": ["y"],
    "loss": "error",
    "optimizer": {"type": "SGD", "args": {"lr": 0.1}},
}
X = torch.randn(20, 2, generator=torch.Generator().manual_seed(0))


def plain_of(pipeline):
    plain = nn.ModuleDict({"y": nn.Linear(2, 2)})
    plain.load_state_dict(pipeline.state_dict())
    return plain


def test_inference_runs_in_parts():
    with hetero.Pipeline(SPEC | {"batching": {}}, in_process=True) as pipeline, torch.no_grad():
        expected = plain_of(pipeline).y(X)
        assert_close(pipeline(X)["y"], expected)
        assert_close(pipeline.submit({"x": X}).result()["y"], expected)


def test_a_step_takes_more_micro_batches_only_if_some_were_asked_for():
    with hetero.Pipeline(SPEC, in_process=True) as pipeline:
        plain = plain_of(pipeline)
        nn.functional.mse_loss(plain.y(X), X).backward()
        torch.optim.SGD(plain.parameters(), lr=0.1).step()
        with pytest.raises(GpuMemoryError, match=r"batch of 20 row.*ask for micro-batches"):
            pipeline.train_step({"x": X})
        result = pipeline.train_step({"x": X}, 2, key="once")
        assert result["note"] == "the GPU ran out of memory, so the step took 4 micro-batches"
        assert pipeline.train_step({"x": X}, 2, key="once") == result
        assert_close(pipeline.state_dict(), plain.state_dict())
