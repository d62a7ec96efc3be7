"""Experts on the host of a GPU worker, against the plain model on the card, or on a CPU."""

import copy
import os
import signal

import pytest
import torch
from torch.testing import assert_close

import hetero

pytest.importorskip("transformers", minversion="5.27")

from tests.experts.architectures import WORDS, tiny

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
IDS = torch.randint(2, WORDS, (4, 9), generator=torch.Generator().manual_seed(0))


def weights_of(pipeline):
    return {name.removeprefix("m.model."): weight for name, weight in pipeline.state_dict().items()}


def test_training_saving_and_recovery(ray_cluster, device, tmp_path):
    plain = tiny("MixtralForCausalLM", num_hidden_layers=3)
    plain.save_pretrained(tmp_path / "model")
    module = {
        "name": "m",
        "type": "hf.Model",
        "args": {"name": str(tmp_path / "model")},
        "device": device,
        "inputs": {"input_ids": "ids", "labels": "ids"},
        "device_map": {"*.experts": "host", "model.layers.1.mlp.experts": "cpu:1"},
    }
    spec = {
        "inputs": {"ids": {"dtype": "int64", "shape": [-1, -1]}},
        "modules": [module],
        "outputs": "m.logits",
        "loss": "m.loss",
        "optimizer": {"type": "SGD", "args": {"lr": 0.1, "momentum": 0.9}, "clip_norm": 0.5},
    }
    optimizer = torch.optim.SGD(plain.to(device).train().parameters(), 0.1, momentum=0.9)
    with hetero.Pipeline(spec) as pipeline:
        assert [worker["name"] for worker in pipeline.workers()] == ["m", "m/cpu:1"]
        for step in range(4):
            if step == 1:
                pipeline.save_checkpoint(tmp_path / "saved")
                saved = weights_of(pipeline)
            if step == 3:
                os.kill(pipeline.workers()[0]["pid"], signal.SIGKILL)
            optimizer.zero_grad()
            (loss := plain(IDS.to(device), labels=IDS.to(device)).loss).backward()
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            optimizer.step()
            result = pipeline.train_step({"ids": IDS}, micro_batches=2)
            assert result["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert_close(weights_of(pipeline), dict(plain.cpu().state_dict()), **CLOSE)
        pipeline.load_checkpoint(tmp_path / "saved")
        assert_close(weights_of(pipeline), saved, rtol=0, atol=0)


@pytest.mark.parametrize("has_worker", [True, False])
def test_a_split_model_generates_and_trains(ray_cluster, device, has_worker):
    model = tiny("GraniteMoeForCausalLM")
    plain = copy.deepcopy(model).to(device)
    hetero.distribute(model, {"*.experts": "host"} | ({"": device} if has_worker else {}))
    try:
        if not has_worker:
            model.to(device)
            assert all(w.is_cpu for name, w in model.named_parameters() if ".experts." in name)
        assert len(hetero.workers(model)) == has_worker
        tokens, losses = [], []
        for one in (model, plain):
            ids = IDS.to(one.device)
            tokens.append(one.generate(ids, max_new_tokens=5, do_sample=False).cpu())
            with torch.autocast(one.device.type, torch.bfloat16):
                losses.append(one(ids, labels=ids).loss.cpu())
            one(ids, labels=ids).loss.backward()
        assert torch.equal(*tokens)
        assert_close(*losses, rtol=0.02, atol=0)
        hetero.gather(model)
    finally:
        hetero.close(model)
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(found.grad.cpu(), expected.grad.cpu(), **CLOSE)
