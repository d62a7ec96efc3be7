"""What CudaAdapter does beyond the behaviour that it shares with DontCast in test_dont_cast.py."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hetero import CudaAdapter, HeteroError


def record_inputs(module):
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append((args[0].device, args[0].dtype)))
    return seen


def assert_same_values_and_gradients(model, reference, x, device):
    results = []
    for module, place in ((model, device), (reference, "cpu")):
        moved = x.to(place, copy=True).requires_grad_()
        output = module(moved)
        assert output.device == moved.device
        output.square().sum().backward()
        gradients = [weight.grad for weight in module.parameters()]
        results.append([tensor.cpu() for tensor in (output, moved.grad, *gradients)])
    assert_close(*results)


def test_cpu_pooling_and_weights_between_layers_on_an_accelerator(accelerator):
    inner = nn.Sequential(nn.MaxPool3d(2), nn.Conv3d(2, 2, 1))
    model = nn.Sequential(nn.Linear(4, 4), CudaAdapter(inner.double()), nn.Linear(2, 3)).double()
    reference = copy.deepcopy(nn.Sequential(model[0], inner, model[2]))
    seen = record_inputs(inner)
    x = torch.randn(1, 2, 4, 4, 4, dtype=torch.float64)
    assert_same_values_and_gradients(model.to(accelerator), reference, x, accelerator)
    assert seen == [(torch.device("cpu"), torch.float64)]


def test_the_reverse_an_accelerator_module_in_a_cpu_model(accelerator):
    reference = nn.Linear(4, 2, dtype=torch.float64)
    inner = copy.deepcopy(reference)
    model = nn.Sequential(CudaAdapter(inner, device=accelerator)).cpu()
    assert inner.weight.device == accelerator
    assert_same_values_and_gradients(model, reference, torch.randn(3, 4).double(), "cpu")


@pytest.mark.parametrize("options", [{}, {"module_type": "float64"}])
def test_a_module_with_no_weights(accelerator, options):
    inner = nn.ReLU()
    seen = record_inputs(inner)
    x = torch.ones(2).to(accelerator)
    for adapter in (CudaAdapter(inner, **options), CudaAdapter(inner, accelerator, **options)):
        output = adapter(x)
        assert (output.device, output.dtype) == (accelerator, torch.float32)
    dtype = torch.float64 if options else torch.float32
    assert seen == [(torch.device("cpu"), dtype), (accelerator, dtype)]


def test_outputs_go_where_the_parent_last_went(accelerator):
    table, ids = nn.Embedding(5, 2), torch.tensor([1])
    model = nn.Sequential(CudaAdapter(table))
    for change, device, dtype in [
        (lambda: model.to(accelerator), accelerator, torch.float32),
        (model.half, accelerator, torch.float16),
        (model.cpu, torch.device("cpu"), torch.float16),
    ]:
        change()
        assert (model(ids).device, model(ids).dtype) == (device, dtype)
        assert table.weight.is_cpu and table.weight.dtype == torch.float32


def test_every_entry_of_a_nested_value_crosses_both_ways(accelerator):
    inner = nn.Identity()
    seen = []
    inner.register_forward_pre_hook(lambda _, args: seen.extend([args[0]["x"], args[0]["ids"][0]]))
    value = {"x": torch.ones(1).to(accelerator), "ids": [torch.tensor([7]).to(accelerator), "a"]}
    output = CudaAdapter(inner)(value)
    assert [tensor.is_cpu for tensor in seen] == [True, True]
    assert output["x"].device == output["ids"][0].device == accelerator and output["ids"][1] == "a"


def test_cuda_spares_the_module_and_share_memory_reaches_it():
    inner = nn.Linear(2, 2)
    nn.Sequential(CudaAdapter(inner)).cuda().share_memory()
    assert inner.weight.is_cpu and inner.weight.is_shared()


def test_the_printed_form_shows_the_module_in_braces():
    assert repr(CudaAdapter(nn.ReLU())) == "CudaAdapter {\n  ReLU()\n}"


def test_what_cannot_be_converted_is_named():
    with pytest.raises(HeteroError, match="type 'object'"):
        CudaAdapter(nn.Identity())([torch.ones(1), object()])
    with pytest.raises(HeteroError, match="cannot use cuda:99"):
        CudaAdapter(nn.Identity(), device="cuda:99")
