"""Every causal mixture of experts in transformers, against the plain model."""

import copy
import re
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close

import hetero
from tests.experts.architectures import ARCHITECTURES, KEYS, WORDS, tiny
from tests.pretrained.support import hf, running

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
IDS = torch.randint(2, WORDS, (2, 12), generator=torch.Generator().manual_seed(0))


def with_lora(model):
    linear = [
        name
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear and re.search(r"att(n|ention)|in_proj", name)
    ]
    config = peft.LoraConfig(r=2, target_modules=linear, init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


def gradients_of(model):
    return {name: w.grad for name, w in model.named_parameters() if w.grad is not None}


def loss_of(logits):
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, IDS[:, 1:])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_and_lora_gradients(architecture):
    plain = with_lora(tiny(architecture))
    model = hetero.distribute(copy.deepcopy(plain), {KEYS.get(architecture, "*.experts"): "host"})
    with torch.no_grad():  # a lone token takes another way through the experts
        assert_close(model(IDS[:1, :1]).logits, plain(IDS[:1, :1]).logits, **CLOSE)
    found, expected = model(IDS).logits, plain(IDS).logits
    assert_close(found, expected, **CLOSE)
    (loss_of(found) + loss_of(expected)).backward()
    assert any(gradient.any() for gradient in gradients_of(plain).values())
    assert_close(gradients_of(model), gradients_of(plain), **CLOSE)


# Each has another kind of experts, or of checkpoint.
TELLING = [
    *("GraniteMoeForCausalLM", "GptOssForCausalLM", "Qwen3MoeForCausalLM"),
    *("NemotronHForCausalLM", "Llama4ForCausalLM"),
]


@pytest.mark.parametrize(
    "architecture",
    [
        kind if kind in TELLING else pytest.param(kind, marks=pytest.mark.long)
        for kind in ARCHITECTURES
    ],
)
@pytest.mark.parametrize("place", ["host", "cpu"])
def test_a_saved_model_gives_the_logits_and_every_gradient(architecture, place, tmp_path):
    plain = tiny(architecture)
    plain.save_pretrained(tmp_path)
    module = hf("m", "Model", tmp_path, {"input_ids": "ids"})
    module["device_map"] = {KEYS.get(architecture, "*.experts"): place}
    inputs = {"ids": {"dtype": "int64", "shape": [-1, -1]}}
    with running(module, inputs=inputs, outputs="m.logits") as pipeline:
        with torch.no_grad():
            assert_close(pipeline(IDS[:1, :1])["m.logits"], plain(IDS[:1, :1]).logits, **CLOSE)
        found, expected = pipeline(IDS)["m.logits"], plain(IDS).logits
        assert_close(found, expected, **CLOSE)
        loss_of(found).backward()
        loss_of(expected).backward()
        gradients = {
            name.removeprefix("m.model."): gradient
            for name, gradient in pipeline.gradients().items()
            if gradient is not None
        }
        assert_close(gradients, gradients_of(plain), **CLOSE)


def test_the_manual_gives_their_count():
    manual = (Path(__file__).parents[2] / "docs/experts.md").read_text()
    assert f"all {len(ARCHITECTURES)} causal" in " ".join(manual.split())
