"""Pretrained models in 8 bits, against transformers with the dequantized weights."""

import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.errors import SpecError
from hetero.modules import Blueprint
from hetero.modules.analysis.footprints import estimate_footprints
from hetero.spec import load_spec
from tests.pretrained.support import hf, ids_of, running, save, spec_of

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
INT8 = {"quantize": "int8"}


@pytest.mark.parametrize(
    ("kind", "sizes", "rounded", "device_map"),
    [
        ("GPT2LMHeadModel", {}, "transformer.h.0.mlp.c_fc.weight", None),
        ("T5EncoderModel", {}, "encoder.block.0.layer.1.DenseReluDense.wo.weight", None),
        ("MixtralForCausalLM", EXPERTS, "model.layers.0.mlp.experts.gate_up_proj", None),
        (  # its experts are transposed, and have biases and a gate of their own
            "GptOssForCausalLM",
            EXPERTS | {"head_dim": 8, "intermediate_size": 24},
            "model.layers.0.mlp.experts.down_proj",
            {"model.layers.0.mlp.experts": "cpu"},
        ),
    ],
)
def test_outputs_and_gradients(tmp_path, kind, sizes, rounded, device_map):
    plain = save(tmp_path, kind, **sizes)
    before = plain.get_parameter(rounded).detach().clone()
    module = hf("m", "Model", tmp_path, {"inputs_embeds": "x"}) | INT8 | {"device_map": device_map}
    output = "m.last_hidden_state" if kind.startswith("T5") else "m.logits"
    with running(module, inputs={"x": {"shape": [-1, -1, 16]}}, outputs=output) as pipeline:
        weights = pipeline.state_dict()
        weights |= {k: torch.randn_like(v) for k, v in weights.items() if k.endswith("proj_bias")}
        pipeline.load_state_dict(weights)
        plain.load_state_dict({k.removeprefix("m.model."): v for k, v in weights.items()})
        change = (plain.get_parameter(rounded) - before).abs().max()
        assert 0 < change <= before.abs().max() / 253
        for shape in ((1, 1, 16), (4, 20, 16)):
            x = torch.randn(shape, requires_grad=True)
            results = pipeline(x)[output], plain(inputs_embeds=x)[output.removeprefix("m.")]
            gradients = [torch.autograd.grad(result[..., 0].sum(), x) for result in results]
            assert_close(*results, rtol=1e-3, atol=1e-3)
            assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_generating_and_planning(tmp_path):
    plain = save(tmp_path, "MixtralForCausalLM", **EXPERTS)
    module, fields = (
        hf("m", "Generate", tmp_path, max_new_tokens=3),
        {"max_memory": {"cpu": "1GiB"}},
    )
    fields["inputs"] = {"ids": {"dtype": "int64", "shape": [-1, -1]}}
    with running(module | INT8, **fields) as pipeline:
        weights = pipeline.state_dict()
        plain.load_state_dict({k.removeprefix("m.model."): v for k, v in weights.items()})
        expected = plain.generate(ids_of("a b c"), max_new_tokens=3)[:, 3:]
        assert torch.equal(pipeline(ids_of("a b c"))["m"][:, : expected.shape[1]], expected)
    floats, held = (
        estimate_footprints(Blueprint(load_spec(spec_of(module | own, **fields)))).modules["m"]
        for own in ({}, INT8)
    )
    assert held.weight_bytes < floats.weight_bytes / 2
    with pytest.raises(SpecError, match="the optimizer would train"):
        hetero.plan(spec_of(module | INT8, optimizer="SGD", **fields), in_process=True)
    with pytest.raises(SpecError, match="no Linear or expert weights"):
        hetero.plan(spec_of(hf("t", "Tokenizer", tmp_path) | INT8), in_process=True)


@pytest.mark.long
def test_compiled_experts_take_new_lengths_and_new_weights(tmp_path):
    plain = save(tmp_path, "MixtralForCausalLM", **EXPERTS)
    module = hf("m", "Model", tmp_path, {"input_ids": "ids"}) | INT8 | {"compile": True}
    fields = {"inputs": {"ids": {"dtype": "int64", "shape": [-1, -1]}}, "outputs": "m.logits"}
    with running(module, **fields) as pipeline, torch.no_grad():
        for _ in range(2):
            weights = pipeline.state_dict()
            plain.load_state_dict({k.removeprefix("m.model."): v for k, v in weights.items()})
            for shape, stance in [((2, 3), "default"), ((5, 20), "fail_on_recompile")]:
                ids = torch.randint(20, shape)
                with torch.compiler.set_stance(stance):
                    assert_close(pipeline(ids)["m.logits"], plain(ids).logits, rtol=1e-3, atol=1e-3)
            pipeline.load_state_dict({"m.model.lm_head.weight": torch.randn(24, 16)}, strict=False)
