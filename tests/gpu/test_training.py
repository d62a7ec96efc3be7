"""Training through a GPU worker, against a plain loop. It also runs on the CPU alone."""

import os
import signal

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero

WIDTH = 16
CLIP_NORM = 0.5


@pytest.fixture(scope="module")
def pipeline(ray_cluster, device):
    square = {"in_features": WIDTH, "out_features": WIDTH}
    spec = {
        "name": "learner",
        "dtype": "float64",
        "inputs": {"x": {"dtype": "float64", "shape": [-1, WIDTH]}},
        "modules": [
            {"name": "first", "type": "Linear", "args": square},
            {"name": "second", "type": "Linear", "args": square, "device": device, "worker": "far"},
            {"name": "cost", "type": "L1Cost"},
            {"name": "error", "type": "MSELoss", "inputs": ["second", "x"]},
        ],
        "loss": {"error": 1.0, "cost": 0.01},
        "optimizer": {"type": "AdamW", "args": {"lr": 0.01}, "clip_norm": CLIP_NORM},
    }
    with hetero.Pipeline(spec) as started:
        yield started


def test_steps_match_a_plain_loop_across_a_checkpoint_and_a_lost_worker(pipeline, device, tmp_path):
    plain = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in ("first", "second")}).double()
    plain.load_state_dict(pipeline.state_dict())
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    torch.manual_seed(0)

    def step_both():
        for micro_batches in (1, 4):
            x = torch.randn(10, WIDTH, dtype=torch.float64)
            guess = plain.second(plain.first(x))
            loss = nn.functional.mse_loss(guess, x) + 0.01 * guess.abs().sum()
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(plain.parameters(), CLIP_NORM)
            optimizer.step()
            result = pipeline.train_step({"x": x}, micro_batches)
            assert result["loss"] == pytest.approx(loss.item())
            assert result["grad_norm"] == pytest.approx(norm.item())
        assert_close(pipeline.state_dict(), plain.state_dict(), rtol=1e-9, atol=1e-9)

    step_both()

    pipeline.save_checkpoint(tmp_path)
    pipeline.train_step({"x": torch.ones(3, WIDTH, dtype=torch.float64)})
    pipeline.load_checkpoint(tmp_path)
    step_both()

    far = next(worker for worker in pipeline.workers() if worker["name"] == "far")
    assert far["device"].startswith(device)
    os.kill(far["pid"], signal.SIGKILL)
    step_both()
