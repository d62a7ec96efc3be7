"""Device maps and modules that cannot be split. No actor starts, and the model stays as it was."""

import threading

import pytest
import torch
from torch import nn

import hetero
from hetero.errors import PlacementError, SpecError
from tests.split.models import zoo


def outline(model):
    parts = [*model.modules(), *model.parameters(), *model.buffers()]
    return [(id(part), type(part), set(vars(part))) for part in parts]


def assert_refused(model, device_map, message, error=SpecError, **options):
    before = outline(model)
    with pytest.raises(error, match=message):
        hetero.distribute(model, device_map, **options)
    assert outline(model) == before


@pytest.mark.parametrize(
    ("device_map", "message"),
    [
        ({"mlp": "cpu", "encodr": "cpu"}, "'encodr' matches no submodule.*did you mean 'encoder'"),
        ({"self_attn": "cpu"}, "did you mean 'encoder.self_attn'"),
        ({"mlp.0.weight": "cpu"}, "it is a weight, so name its module 'mlp.0'"),
        ({"qqq": "cpu"}, "'qqq' matches no submodule.*names start with 'does'"),
        ({0: "cpu"}, "key 0 matches no submodule"),
        ({"mlp": "cdua"}, "'cdua', given for 'mlp', is not a device; did you mean 'cuda'"),
        ({"mlp": "disk"}, "'disk', given for 'mlp', is not a device"),
        ({}, "pass a dict"),
        ("balanced", "device_map is 'balanced'"),
        (
            {"tied.table": "cpu", "tied.head": "cuda"},
            "'tied.table.weight' on cpu and 'tied.head.weight' on cuda are one tied weight",
        ),
        (
            {"twice.first": "cpu", "twice.second": 1},
            "'twice.first' on cpu and 'twice.second' on cuda:1 are one module",
        ),
    ],
)
def test_a_wrong_device_map_is_named(device_map, message):
    assert_refused(zoo(), device_map, message, fallback="cpu")


def share_memory(model):
    model[1].weight = nn.Parameter(model[0].weight)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: m.__setitem__(0, nn.LazyLinear(2)), "'0.weight'.*no shape yet"),
        (lambda m: m[0].to("meta"), "'0.weight'.*meta device"),
        (lambda m: m[0].register_buffer("edges", torch.eye(2).to_sparse()), "'0.edges'.*sparse"),
        (lambda m: m[0].bias.register_hook(print), "'0.bias'.*gradient hook"),
        (lambda m: setattr(m[0], "forward", print), "'0'.*patched forward"),
        (lambda m: setattr(m[0], "lock", threading.Lock()), "'0' cannot be sent.*lock"),
        (lambda m: setattr(m[0], "next", [m[1]]), "within '0' refers to '1'"),
        (share_memory, "'1.weight'.*shares memory with '0.weight'"),
    ],
)
def test_a_module_that_cannot_move_is_named(spoil, message):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    spoil(model)
    assert_refused(model, {"0": "cpu"}, message)


def test_a_module_is_not_split_twice(split):
    assert_refused(split, {"mlp": "cpu"}, "'mlp.0'.*on a worker already")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_with_no_gpu_names_the_fallback():
    assert_refused(zoo(), {"mlp": "cuda"}, "fallback: cpu", PlacementError)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (torch.relu, {}, "pass an nn.Module"),
        (nn.ReLU(), {"dtype": torch.int64}, "pass a floating type"),
        (nn.ReLU(), {"fallback": "gpu"}, "fallback must be 'cpu' or None"),
        (nn.ReLU(), {"device": "tpu"}, "'tpu', given for the module, is not a device"),
    ],
)
def test_wrong_arguments_of_remote_are_named(module, options, message):
    with pytest.raises(SpecError, match=message):
        hetero.remote(module, **options)
