"""Host parts inside a model on another device, against the plain model on the CPU."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hetero.adapters.host import keep_on_host, release_from_host


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.tower = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.head = nn.Linear(4, 2)

    def forward(self, ids):
        hidden = self.table(ids)
        for block in self.blocks[:2]:
            hidden = hidden + block(hidden)
        return self.head(hidden + self.tower(hidden) + self.tower[0](hidden))


class Writer(nn.Module):
    def forward(self, x, seen, named):
        seen.append(x.mul_(2) + 1)
        named["sum"] = named.pop("other") + x
        return x


def gradients_of(model):
    return {name: w.grad.cpu() for name, w in model.named_parameters() if w.grad is not None}


@pytest.mark.parametrize("is_moved_first", [False, True])
def test_host_parts_stay_while_the_model_moves_and_is_cast(accelerator, is_moved_first):
    plain, ids = (
        Model().to(torch.float32 if is_moved_first else torch.float64),
        torch.randint(10, (5,)),
    )
    model = copy.deepcopy(plain).to(accelerator if is_moved_first else "cpu")
    for part in (model.table, model.blocks, model.tower):
        keep_on_host(part)
    model.to(accelerator, torch.float32)
    plain.float()
    assert list(model.state_dict()) == list(plain.state_dict())
    assert [name for name, w in model.named_parameters() if not w.is_cpu] == [
        "head.weight",
        "head.bias",
    ]
    for given in (ids, ids.to(accelerator)):
        found, expected = model(given), plain(ids)
        assert found.device == accelerator
        assert_close(found.cpu(), expected)
    found.square().sum().backward()
    expected.square().sum().backward()
    assert_close(gradients_of(model), gradients_of(plain))
    model.zero_grad()
    release_from_host(model)
    assert {weight.device for weight in model.parameters()} == {accelerator}
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))


def test_changes_to_arguments_reach_the_originals(accelerator):
    keep_on_host(writer := Writer())
    leaf = torch.ones(2).to(accelerator).requires_grad_()
    x = leaf * 3
    seen, named = [x], {"other": leaf}
    assert writer(x, seen, named=named) is x and seen[0] is x
    assert [tensor.cpu().tolist() for tensor in (*seen, *named.values())] == [
        [6, 6],
        [7, 7],
        [7, 7],
    ]
    assert seen[1].device == accelerator and list(named) == ["sum"]
    (x + seen[1]).sum().backward()
    assert leaf.grad.cpu().tolist() == [12, 12]


def test_a_worker_puts_no_expert_on_its_device(accelerator):
    from hetero.split.placement.device_map import host_parts
    from hetero.worker.placing import put_on_device
    from tests.experts.architectures import tiny

    plain, ids = tiny("GraniteMoeForCausalLM", attn_implementation="eager"), torch.arange(12)[None]
    model = copy.deepcopy(plain)
    context = SimpleNamespace(device=accelerator, is_on_gpu=True, threads=None)
    put_on_device(model, host_parts(model, {"*.experts": "host"}).values(), context)
    assert all(w.is_cpu == (".experts." in name) for name, w in model.named_parameters())
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, plain)]
    for _ in range(2):
        found, expected = model(ids.to(accelerator)).logits, plain(ids).logits
        assert_close(found.cpu(), expected, rtol=1e-3, atol=1e-4)
        for logits, optimizer in zip((found, expected), optimizers, strict=True):
            optimizer.zero_grad()
            logits.square().mean().backward()
            optimizer.step()
        assert_close(gradients_of(model), gradients_of(plain), rtol=1e-3, atol=1e-4)
