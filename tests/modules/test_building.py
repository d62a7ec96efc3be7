from collections import namedtuple

import pytest
import torch
from torch import nn

from hetero.errors import ModuleError, SpecError
from hetero.modules import Invocation, build, pick, resolve
from hetero.modules.construction import catalogue
from hetero.spec import ModuleSpec

CUSTOM = "tests.modules.custom"
SIZES = {"in_features": 4, "out_features": 2}


def built(seed=0, **fields):
    spec = ModuleSpec(**{"name": "m", "type": "Linear", "args": SIZES, **fields})
    return spec, build(spec, resolve(spec), seed=seed, dtype="float32")


def weight(**fields):
    return built(**fields)[1].weight


def test_weights_depend_on_seed_and_name_alone():
    state = torch.get_rng_state()
    first = weight()
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(3)
    assert torch.equal(weight(device="cuda", worker="other"), first)
    assert torch.equal(weight(dtype="float64"), first.double())
    assert not torch.equal(weight(seed=1), first)
    assert not torch.equal(weight(name="n"), first)


def test_a_function_may_make_the_module():
    _, module = built(type=f"{CUSTOM}:mlp", args={"width": 3}, dtype="float16", frozen=True)
    assert not module.training
    assert {(each.dtype, each.requires_grad) for each in module.parameters()} == {
        (torch.float16, False)
    }


def test_class_weights_become_a_tensor():
    _, loss = built(type="CrossEntropyLoss", args={"weight": [1, 3]})
    scores, labels = torch.tensor([[1.0, 2.0], [0.0, 5.0]]), torch.tensor([0, 1])
    expected = nn.functional.cross_entropy(scores, labels, torch.tensor([1.0, 3.0]))
    assert loss(scores, labels) == expected


@pytest.mark.parametrize(
    ("type_name", "args", "pattern"),
    [
        ("Liner", {}, "type: .*did you mean 'Linear'"),
        ("l1cost", {}, "did you mean 'L1Cost'"),
        ("Parameter", {}, "neither a torch.nn module"),
        ("functional", {}, "neither a torch.nn module"),
        ("ModuleList", {}, "only holds other modules"),
        ("LazyLinear", {}, "use Linear"),
        ("no_such_package:Net", {}, "cannot be imported"),
        (f"{CUSTOM}:Tide", {}, "did you mean 'Tied'"),
        ("pathlib:Path", {}, "is not a module"),
        (f"{CUSTOM}:not_a_module", {}, "returned a int"),
        ("Linear", {"in_feature": 1}, "args.in_feature: .*did you mean 'in_features'"),
        ("Linear", {"in_features": 1}, "needs out_features"),
        ("Linear", {**SIZES, "bias": "false"}, "args.bias: expected true or false"),
        ("Linear", {**SIZES, "device": "cpu"}, "args.device: .*out of args"),
        ("Linear", {**SIZES, "dtype": "float64"}, "args.dtype: .*out of args"),
        ("Linear", {**SIZES, "in_features": -1}, "cannot be built"),
        ("MaxPool2d", {"kernel_size": "(2, 2)"}, r"a list such as \[3, 3\]"),
        ("Conv1d", {"in_channels": 1, "dilation": [[0]]}, "args.dilation: expected a number"),
    ],
)
def test_a_bad_type_or_argument_is_named(type_name, args, pattern):
    with pytest.raises(SpecError, match=rf"^modules\.m\..*{pattern}"):
        built(type=type_name, args=args)


def test_a_missing_transformers_names_the_extra(monkeypatch):
    monkeypatch.setattr(catalogue, "find_spec", lambda name: None)
    with pytest.raises(SpecError, match=r"hetero\[hf\]"):
        built(type="hf.Model")


@pytest.mark.parametrize(
    ("flags", "given", "returned"),
    [
        ({}, torch.float16, torch.float32),
        ({"cast_out": False}, torch.float32, torch.float64),
        ({"cast_in": False}, torch.float64, torch.float64),
        ({"cast_in": False, "cast_out": True}, torch.float64, torch.float32),
    ],
)
def test_a_call_follows_the_adapter_rule(flags, given, returned):
    x = torch.ones(3, 4, dtype=given, requires_grad=True)
    for inputs in (["x"], {"input": "x"}):
        spec, module = built(dtype="float64", inputs=inputs, **flags)
        result = Invocation(spec, torch.float32).call(module, [x])
        assert result.dtype is returned and torch.equal(result, module(x.double()).to(returned))
    result.sum().backward()
    assert x.grad.dtype is given


def test_an_id_is_never_cast():
    sizes = {"num_embeddings": 2050, "embedding_dim": 2}
    spec, table = built(type="Embedding", args=sizes, dtype="float16")
    row = Invocation(spec, torch.float32).call(table, [torch.tensor(2049)])
    assert torch.equal(row, table.weight[2049].float())


def test_picks_follow_positions_keys_and_fields():
    value = (0, {"pair": namedtuple("Pair", "left right")("l", "r")}, torch.eye(2).max(0))
    assert pick(value, "m") is value
    assert pick(value, "m.1.pair.right") == pick(value, "m.1.pair.1") == "r"
    assert pick(value, "m.2.indices").tolist() == [0, 1]
    for reference, pattern in [
        ("m.3", "'m' holds only 0, 1, 2"),
        ("m.1.pear", "did you mean 'pair'"),
        ("m.2.0.0", "'m.2.0' is a Tensor"),
    ]:
        with pytest.raises(ModuleError, match=pattern):
            pick(value, reference)


def unusual_types():
    torch.manual_seed(0)
    quantized, spectral = nn.Linear(4, 4), nn.Linear(4, 4, dtype=torch.complex64)
    quantized.weight = nn.Parameter(quantized.weight.to(torch.float8_e4m3fn), requires_grad=False)
    quantized.register_buffer("weight_scale", torch.tensor(1e-9))
    return nn.Sequential(quantized, spectral, nn.Linear(4, 4))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_fp8_and_complex_weights_outlive_the_cast(dtype):
    module = build(ModuleSpec(name="m", type="own:Type"), unusual_types, seed=0, dtype=dtype)
    for name, weight in unusual_types().state_dict().items():
        is_cast = name in ("0.bias", "2.weight", "2.bias")
        expected = weight.to(getattr(torch, dtype)) if is_cast else weight
        torch.testing.assert_close(module.state_dict()[name], expected, rtol=0, atol=0)
