"""A device-side assert and a GPU that is out of memory. On the CPU the module pretends both."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.api.errors import status_of
from hetero.errors import GpuMemoryError, ModuleError
from hetero.runtime import supervisor
from tests.gpu import models
from tests.gpu.models import Unruly
from tests.server import wait_until

CLOSE = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}


@pytest.fixture(scope="module")
def pipeline(ray_cluster, device):
    unruly = {"type": f"{models.__name__}:Unruly", "inputs": ["x", "order"], "device": device}
    spec = {
        "name": "unruly",
        "inputs": {"x": {"shape": [-1, 4]}, "order": {"dtype": "int64", "shape": [-1]}},
        "modules": [
            {"name": "y", **unruly},
            {"name": "error", "type": "MSELoss", "inputs": ["y", "x"]},
            {"name": "centred", "type": "Softmax", "args": {"dim": 0}, "inputs": ["y"]},
            {"name": "facts", "type": f"{models.__name__}:Facts", "inputs": ["y"]},
        ],
        "outputs": ["y", "centred", "facts"],
        "loss": {"error": 1.0},
        "optimizer": {"type": "SGD", "args": {"lr": 0.1}},
        "batching": {"max_size": 64},  # the word that a class of one's own may have its batch cut
    }
    with hetero.Pipeline(spec) as started:
        yield started


@pytest.fixture
def plain(pipeline, device):
    linear = nn.Linear(4, 4, device=device)
    linear.load_state_dict({key[9:]: each for key, each in pipeline.state_dict().items()})
    return linear


def batch(rows, order=0):
    torch.manual_seed(rows)
    return {"x": torch.randn(rows, 4), "order": torch.full((rows,), order)}


@torch.no_grad()
def infer(pipeline, inputs, output="y"):
    return pipeline.compute(inputs, [output])[output]


def test_a_batch_too_large_for_the_gpu_runs_in_parts(pipeline, plain, device, caplog):
    inputs = batch(41, Unruly.BE_GREEDY)
    expected = plain(inputs["x"].to(device)).detach()
    with caplog.at_level(logging.WARNING):
        assert_close(infer(pipeline, inputs), expected, **CLOSE)
    assert "ran out of memory on 41 rows, so they ran 11 at a time" in caplog.text
    assert_close(pipeline.submit(inputs, outputs=["y"]).result()["y"], expected, **CLOSE)


@pytest.mark.parametrize(
    ("order", "output"), [(Unruly.BE_INSATIABLE, "y"), (Unruly.BE_GREEDY, "centred")]
)
def test_what_cannot_run_in_parts_has_an_error_with_the_sizes(pipeline, order, output):
    words = r"batch of 20 row.* in module 'y' \(it asked for [\d.]+ GiB more, with .* of .* free\)"
    with pytest.raises(GpuMemoryError, match=words) as caught:
        infer(pipeline, batch(20, order), output)
    assert status_of(caught.value) == 507
    assert infer(pipeline, batch(1), "facts")["cached bytes"] < 2**30
    assert pipeline.statistics().restarts == 0


def test_a_step_too_large_for_the_gpu_takes_more_micro_batches(pipeline, plain, device):
    inputs = batch(40, Unruly.BE_GREEDY)
    x = inputs["x"].to(device)
    nn.functional.mse_loss(plain(x), x).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    result = pipeline.train_step(inputs, key="once")
    assert result["note"] == "the GPU ran out of memory, so the step took 4 micro-batches"
    assert pipeline.train_step(inputs, key="once") == result
    with pytest.raises(GpuMemoryError, match="batch of 6 row"):
        pipeline.train_step(batch(6, Unruly.BE_INSATIABLE))
    assert_close(list(pipeline.state_dict().values()), list(plain.state_dict().values()), **CLOSE)


def test_the_callers_settings_hold_for_each_run(pipeline):
    torch.set_float32_matmul_precision("high")
    try:
        assert infer(pipeline, batch(1), "facts")["precision"] == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert infer(pipeline, batch(1), "facts")["precision"] == "highest"


def test_repeated_asserts_neither_end_the_pipeline_nor_fail_another_request(
    pipeline, plain, device, monkeypatch
):
    monkeypatch.setattr(supervisor, "MOST_RESTARTS", 1)
    with pytest.raises(ModuleError, match="device-side assert"):
        infer(pipeline, batch(2, Unruly.TRIP_ASSERT))
    dispatcher = pipeline.driver.dispatcher
    with ThreadPoolExecutor(2) as pool:  # both wait for the replacement, and then start together
        guilty = pool.submit(infer, pipeline, batch(2, Unruly.TRIP_ASSERT))
        wait_until(lambda: dispatcher.count == 1)
        innocent = pool.submit(infer, pipeline, batch(3))
        assert isinstance(guilty.exception(), ModuleError)
        assert_close(innocent.result(), plain(batch(3)["x"].to(device)).detach(), **CLOSE)
    assert pipeline.state == "ready" and pipeline.statistics().restarts == 2
