"""Compiled modules against plain PyTorch on the same device.

On the CPU they run in this process, and their graphs as they are, which proves the tests alone.
"""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import ModuleError
from tests.gpu import models
from tests.pipeline.compiled import graphs

__all__ = ["graphs"]

CLOSE = {"atol": 2e-4, "rtol": 1e-3}


@pytest.fixture
def start(device, request, tmp_path):
    """Gives the pipeline and the plain model, with the same weights."""
    request.getfixturevalue("graphs" if device == "cpu" else "ray_cluster")
    model = models.classifier(tmp_path)

    def start(mode, **fields):
        entry = model.entry | {"name": "model", "device": device, "compile": mode}
        loss = {"name": "loss", "type": "CrossEntropyLoss", "inputs": ["model.logits", "label"]}
        spec = {
            "inputs": {"ids": {"dtype": "int64"}, "label": {"dtype": "int64"}},
            "modules": [entry | {"inputs": {"input_ids": "ids"}}, loss],
            "outputs": ["model.logits"],
        }
        pipeline = hetero.Pipeline(spec | fields, in_process=device == "cpu")
        request.addfinalizer(pipeline.close)
        pipeline.load_state_dict(weights())
        return pipeline

    def weights():
        return {model.prefix + k: v.cpu() for k, v in model.plain.state_dict().items()}

    start.plain, start.weights = model.plain.to(device), weights
    return start


@pytest.mark.timeout(500)
@torch.no_grad()
def test_cuda_graphs_keep_answers_apart_check_ids_and_take_new_weights(start, device):
    pipeline = start("reduce-overhead")
    workers = pipeline.workers()

    def check():
        """A shape is recorded on its second call, and replayed from its third."""
        batches = [torch.randint(models.WORDS, (rows, 12)) for rows in (2, 4) * 5]
        futures = [pipeline.submit({"ids": ids}) for ids in batches]
        for ids, future in zip(batches, futures, strict=True):
            expected = start.plain(input_ids=ids.to(device))["logits"].cpu()
            assert_close(future.result()["model.logits"], expected, **CLOSE)

    check()
    with pytest.raises(ModuleError, match=f"id {models.WORDS} is out of range"):
        pipeline(ids=torch.full((2, 12), models.WORDS))
    for weight in start.plain.parameters():
        weight.mul_(1.5)
    pipeline.load_state_dict(start.weights())
    check()
    assert pipeline.workers() == workers


@pytest.mark.timeout(500)
def test_steps_of_micro_batches_give_plain_torchs_weights(start, device):
    sgd = {"type": "SGD", "args": {"lr": 0.1}}
    pipeline = start("reduce-overhead", loss={"loss": 1}, optimizer=sgd)
    optimizer = torch.optim.SGD(start.plain.parameters(), lr=0.1)
    for length in (9, 14, 11):
        ids, label = torch.randint(models.WORDS, (8, length)), torch.randint(models.CLASSES, (8,))
        step = pipeline.train_step({"ids": ids, "label": label}, micro_batches=2)
        logits = start.plain(input_ids=ids.to(device))["logits"]
        loss = nn.functional.cross_entropy(logits, label.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert step["loss"] == pytest.approx(loss.item(), abs=1e-3) and "note" not in step
    assert_close(dict(pipeline.state_dict()), start.weights(), **CLOSE)
