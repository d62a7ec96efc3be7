"""The ways that people train, on a split model, against the plain one on the same device."""

import copy
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from tests.gpu import models
from tests.gpu.models import WORDS
from tests.gpu.test_models import CLOSE, assert_same_gradients
from tests.own_models.support import batch, inputs_of, plain_ranker, ranker_spec

needs_trainer = pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
needs_peft = pytest.mark.skipif(not find_spec("peft"), reason="needs peft")
IDS = torch.randint(WORDS, (16, 12), generator=torch.Generator().manual_seed(0))


def with_lora(model):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


@pytest.fixture(scope="module")
def pairs(ray_cluster, device):
    """By name: a split model and its plain twin. They share one worker, to spare its start."""
    model, blocks = models.language_model()
    names = ["loop", "trainer", "lora_after"]
    split = nn.ModuleDict({name: copy.deepcopy(model) for name in names})
    keys = [f"{name}.{blocks}" for name in names]
    if find_spec("peft"):
        split["lora"] = with_lora(model)
        keys.append(f"lora.base_model.model.{blocks}")
    plain = copy.deepcopy(split).to(device)
    hetero.distribute(split, dict.fromkeys(keys, device))
    yield {name: (split[name], plain[name]) for name in split}
    hetero.close(split)


def loss_of(model, device="cpu"):
    ids = IDS.to(device)
    return nn.functional.cross_entropy(model(ids)["logits"].float().mT, ids)


def assert_same_weights(model, plain):
    assert_close(dict(model.state_dict()), dict(plain.state_dict()), **CLOSE)


def test_autocast(pairs, device):
    (model, plain), losses = pairs["loop"], []
    for each, place in ((model.to(device), device), (plain, device)):
        each.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            losses.append(loss_of(each, place))
        losses[-1].backward()
    assert_close(*losses, **CLOSE)
    assert_same_gradients(model, plain)
    model.cpu()


@pytest.mark.skipif(not models.HAS_TRANSFORMERS, reason="needs transformers")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(pairs, device, reentrant):
    model, plain = pairs["loop"]
    for each, place in ((model, "cpu"), (plain, device)):
        each.train().zero_grad()
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
        loss_of(each, place).backward()
        each.eval().gradient_checkpointing_disable()
    assert_same_gradients(model, plain)


def test_two_optimizers_that_each_have_remote_and_local_weights(pairs, device):
    model, plain = pairs["loop"]
    for each, place, make in (
        (model, "cpu", hetero.Optimizer),
        (plain, device, lambda weights, kind, **options: kind(weights, **options)),
    ):
        weights = list(each.parameters())
        optimizers = [
            make(weights[::2], torch.optim.SGD, lr=0.1, momentum=0.9),
            make(weights[1::2], torch.optim.Adagrad, lr=0.01, initial_accumulator_value=0.1),
        ]
        for _ in range(3):
            for optimizer in optimizers:
                optimizer.zero_grad()
            loss_of(each, place).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert_same_weights(model, plain)


@needs_trainer
def test_trainer_resumes(pairs, device, tmp_path):
    from transformers import Trainer, TrainingArguments

    def train(model, folder, optimizer, **resuming):
        arguments = TrainingArguments(
            str(tmp_path / folder),
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            use_cpu=device == "cpu",
            disable_tqdm=True,
        )
        rows = [{"input_ids": row, "labels": row} for row in IDS]
        Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train(
            **resuming
        )

    (model, plain), options = pairs["trainer"], {"lr": 0.01, "eps": 1e-3}
    train(plain, "plain", torch.optim.AdamW(plain.parameters(), **options))
    train(model, "split", hetero.Optimizer(model, torch.optim.AdamW, **options))
    assert_same_weights(model, plain)
    for folder in ("split", "plain"):
        optimizer = hetero.Optimizer(model, torch.optim.AdamW, **options)
        checkpoint = str(tmp_path / folder / "checkpoint-2")
        train(model, "resumed", optimizer, resume_from_checkpoint=checkpoint)
        assert_same_weights(model, plain)


@needs_peft
@pytest.mark.parametrize("name", ["lora", "lora_after"])
def test_lora_added_before_or_after_the_split(pairs, device, name, tmp_path):
    from safetensors.torch import load_file

    model, plain = pairs[name]
    if name == "lora_after":
        model, plain = with_lora(model), with_lora(plain.cpu()).to(device)
    for each, place, optimizer in (
        (model, "cpu", hetero.Optimizer(model, torch.optim.SGD, lr=1.0)),
        (plain, device, torch.optim.SGD(plain.parameters(), lr=1.0)),
    ):
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(each, place).backward()
            optimizer.step()
        each.save_pretrained(tmp_path / str(each is plain))
    saved = [load_file(tmp_path / each / "adapter_model.safetensors") for each in ("False", "True")]
    assert_close(*saved, **CLOSE)
    assert all(each.any() for each in saved[0].values())
    assert_close(loss_of(model), loss_of(plain, device), **CLOSE)


@pytest.mark.gpu  # on the CPU, tests/own_models has it
@pytest.mark.parametrize("own_device", ["cpu", "cuda"])
def test_a_device_map_in_a_spec(ray_cluster, own_device):
    spec = ranker_spec(fallback=None)
    spec["modules"][0]["device"] = own_device
    with hetero.Pipeline(spec) as pipeline:
        plain = plain_ranker(pipeline)
        for each in (pipeline(**inputs_of(batch(0)))["model"], plain(**inputs_of(batch(0)))):
            each.square().sum().backward()
        expected = {name: each.grad for name, each in plain.named_parameters("model")}
        assert_close(pipeline.gradients(), expected, **CLOSE)
        results = [pipeline.train_step(batch(0), micro_batches=8) for _ in range(20)]
    assert results[-1]["loss"] < results[0]["loss"] and "note" not in results[-1]
