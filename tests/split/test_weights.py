"""The weights of a split model, as the rest of a program sees them."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from hetero.errors import InputError, ModuleError, SpecError
from tests.split.oracle import assert_alike, gradients


def described(model):
    return [(name, each.shape, each.dtype, each.device) for name, each in model.named_parameters()]


def fixed_state(model):
    return {name: each for name, each in model.state_dict().items() if "grows" not in name}


def test_parameters_and_state_dict_keep_their_names_and_order(split, plain):
    assert described(split) == described(plain)
    assert list(fixed_state(split)) == list(fixed_state(plain))
    assert_close(fixed_state(split), fixed_state(plain), rtol=0, atol=0)
    assert {type(each) for each in split.state_dict().values()} == {torch.Tensor}
    assert isinstance(split.mlp[0], nn.Linear)
    assert "Linear@cpu" in repr(split.mlp)


def test_the_caller_keeps_no_copy_of_a_moved_weight(split):
    with torch._C.DisableTorchFunctionSubclass():
        assert split.mlp[2].weight.untyped_storage().nbytes() == 4


@pytest.mark.parametrize("name", ["tied", "half_tied"])
def test_tied_weights_are_one_tensor_in_the_state_dict(split, name):
    state = split[name].state_dict()
    assert split[name].head.weight is split[name].table.weight
    assert state["head.weight"].data_ptr() == state["table.weight"].data_ptr()


def test_a_state_dict_is_saved_and_loaded(split, plain):
    saved = safetensors.torch.load(safetensors.torch.save(split.mlp.state_dict()))
    halved = {name: each / 2 for name, each in saved.items()}
    split.mlp.load_state_dict(halved, assign=True)
    plain.mlp.load_state_dict(halved)
    assert_alike(split, plain, lambda model, x: model.mlp(x))


def test_weights_of_the_wrong_shape_are_named_and_nothing_is_loaded(split, plain):
    wrong = {name: each + 1 for name, each in fixed_state(plain).items()}
    wrong["mlp.2.bias"] = torch.zeros(3)
    with pytest.raises(InputError, match=r"'mlp\.2\.bias' has shape \[3\].*needs \[8\]"):
        split.load_state_dict(wrong, strict=False)
    assert_close(fixed_state(split), fixed_state(plain), rtol=0, atol=0)


CHANGES = {
    "an initializer": lambda weight: nn.init.constant_(weight, 0.3),
    "a row of .data": lambda weight: weight.data[1].zero_(),
    "an item": lambda weight: weight.detach().__setitem__((0, 0), 9.0),
    "a new .data": lambda weight: setattr(weight, "data", torch.ones(8, 4)),
    "out=": lambda weight: torch.mul(weight.data, 2, out=weight.data),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_a_weight_reaches_its_worker(split, plain, change):
    for model in (split, plain):
        change(model.mlp[0].weight)
    assert_alike(split, plain, lambda model, x: model.mlp(x))


def test_a_weight_can_be_read_in_the_usual_ways(split, plain):
    weight, expected = split.mlp[0].weight, plain.mlp[0].weight
    assert weight.tolist() == weight.detach().cpu().numpy().tolist() == expected.tolist()
    assert_close(copy.deepcopy(weight), expected)
    file = io.BytesIO()
    torch.save([weight, weight.data], file)
    assert_close(torch.load(io.BytesIO(file.getvalue())), [expected, expected])


@pytest.mark.parametrize("results", ["kept"], indirect=True)  # once, as it leaves state behind
def test_buffers_that_a_forward_replaces_or_creates_are_seen(split, plain):
    for x in torch.randn(2, 3, 4):
        assert_close(split.grows(x), plain.grows(x))
    assert split.grows.rows.shape == (6, 4)
    assert_close(split.grows.state_dict(), plain.grows.state_dict())


def test_a_cast_of_the_parent_reaches_the_worker_and_spares_dont_cast(split, plain):
    assert_alike(split, plain, lambda model, x: model.cast(x))
    try:
        split.double(), plain.double()
        assert described(split) == described(plain)
        assert_close(gradients(split), gradients(plain), rtol=1e-6, atol=1e-6)
        ids = torch.tensor([1, 2])
        assert_alike(split, plain, lambda model, x: model.lstm(x.double())[0])
        assert_alike(split, plain, lambda model, x: model.half_tied(ids))
    finally:
        split.float()


def test_torchs_own_clipping_reaches_remote_gradients(split, plain):
    norms = []
    for model in (split, plain):
        model.mlp(torch.ones(4)).sum().backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    assert_close(*norms)
    assert_close(gradients(split), gradients(plain))


def test_what_cannot_work_on_a_remote_weight_is_refused_by_name(split):
    weight = split.mlp[0].weight
    with pytest.raises(ModuleError, match=r"grad\(\) cannot be used on 'mlp\.0\.weight'"):
        torch.autograd.grad(split.mlp(torch.ones(4)).sum(), [weight], allow_unused=True)
    with pytest.raises(ModuleError, match=r"backward\(\) cannot be used on 'mlp\.0\.weight'"):
        split.mlp(torch.ones(4)).sum().backward(inputs=[weight])
    with pytest.raises(ModuleError, match=r"register_hook\(\) cannot be used on 'mlp\.0\.weight'"):
        weight.register_hook(print)
    with pytest.raises(InputError, match=r"'mlp\.0\.weight' has shape \[8, 4\]"):
        weight.data = torch.zeros(2)
    with pytest.raises(SpecError, match=r"Linear@cpu is on a worker, and cannot be copied"):
        copy.deepcopy(split.mlp)
