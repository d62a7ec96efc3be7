"""Training through a GPU worker, against a plain loop. It also runs on the CPU alone."""

import os
import signal

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from tests.pipeline.oracle import Oracle

WIDTH = 16
CLIP_NORM = 0.5


def spec_on(device):
    linear = {"type": "Linear", "args": {"in_features": WIDTH, "out_features": WIDTH}}
    return {
        "name": "learner",
        "dtype": "float64",
        "inputs": {"x": {"dtype": "float64", "shape": [-1, WIDTH]}},
        "modules": [
            {"name": "first", **linear, "inputs": ["x"]},
            {"name": "second", **linear, "inputs": ["first"], "device": device, "worker": "far"},
            {"name": "cost", "type": "L1Cost", "inputs": ["second"]},
            {"name": "error", "type": "MSELoss", "inputs": ["second", "x"]},
        ],
        "loss": {"error": 1.0, "cost": 0.01},
        "optimizer": {"type": "AdamW", "args": {"lr": 0.01}, "clip_norm": CLIP_NORM},
    }


@pytest.fixture(scope="module")
def pipeline(ray_cluster, device):
    with hetero.Pipeline(spec_on(device)) as started:
        yield started


def test_steps_match_a_plain_loop_across_a_checkpoint_and_a_lost_worker(pipeline, device, tmp_path):
    plain = Oracle(spec_on(device), pipeline.state_dict()).train()
    optimizer = plain.optimizer()
    torch.manual_seed(0)

    def step_both():
        for micro_batches in (1, 4):
            x = torch.randn(10, WIDTH, dtype=torch.float64)
            loss = plain.loss({"x": x})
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


def test_a_recommender_with_a_table_in_shards_and_one_on_the_device(ray_cluster, device):
    args = {"num_embeddings": 100, "embedding_dim": WIDTH, "sparse": True}
    far = {"device": device, "worker": "far"}
    spec = {
        "dtype": "float64",
        "inputs": {
            "tags": {"dtype": "int64", "ragged": True},
            "seen": {"dtype": "int64", "ragged": True},
        },
        "modules": [
            {
                "name": "large",
                "type": "EmbeddingBag",
                "args": args,
                "inputs": ["tags"],
                "shards": 2,
            },
            {"name": "small", "type": "EmbeddingBag", "args": args, "inputs": ["seen"], **far},
            {"name": "error", "type": "MSELoss", "inputs": ["large", "small"], **far},
        ],
        "loss": {"error": 1.0},
        "optimizer": {"type": "Adagrad", "args": {"lr": 0.1}},
    }
    torch.manual_seed(0)
    with hetero.Pipeline(spec) as pipeline:
        plain = Oracle(spec, pipeline.state_dict()).train()
        optimizer = plain.optimizer()
        for micro_batches in (1, 3):
            batch = {
                name: torch.nested.nested_tensor(
                    [torch.randint(100, (row % 4,)) for row in range(30)], layout=torch.jagged
                )
                for name in spec["inputs"]
            }
            optimizer.zero_grad()
            plain.loss(batch).backward()
            optimizer.step()
            pipeline.train_step(batch, micro_batches)
        assert_close(pipeline.state_dict(), plain.state_dict())
