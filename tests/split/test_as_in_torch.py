"""What changes between a split model's calls, and what its optimizer keeps, goes as in torch."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hetero
from hetero.errors import ModuleError, SpecError

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


class Adapted(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.base, self.adapter = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.scale, self.checkpoints = 1.0, checkpoints

    def switch(self, is_on):
        self.scale = float(is_on)
        self.adapter.requires_grad_(is_on)

    def inner(self, x):
        return (self.base(x) + self.scale * self.adapter(x)).tanh()

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False) if self.checkpoints else self.inner(x)


def pair(model, device_map):
    return model, hetero.distribute(copy.deepcopy(model), device_map, in_process=True)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_reference_pass_between_forward_and_backward_leaves_the_gradients(checkpoints):
    gradients = []
    for model in pair(nn.Sequential(Adapted(checkpoints)), {"0": "cpu"}):
        policy = model(X)
        model[0].switch(False)
        with torch.no_grad():
            reference = model(X)
        model[0].switch(True)
        (policy - reference).square().sum().backward()
        gradients.append(model[0].adapter.weight.grad.clone())
    assert_close(*gradients)


class Hidden(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden, hidden.tanh()


@pytest.mark.parametrize("weight", [0, 0.5])
def test_a_hidden_results_gradient_is_refused_also_beside_an_inputs(weight):
    plain, split = pair(nn.Sequential(Hidden(4, 4)), {"0": "cpu"})
    x = X.clone().requires_grad_()

    def gradients(model, wanted):
        hidden, logits = model(x)
        loss = logits.sum() + (weight * hidden.sum() if weight else 0)
        return torch.autograd.grad(loss, [x, (hidden, logits)[wanted]])

    assert_close(gradients(split, 1), gradients(plain, 1))
    with pytest.raises(ModuleError, match="one of its results from another"):
        gradients(split, 0)


class AddsInto(nn.Module):
    def forward(self, one, other):
        return one.add_(1) * other


def test_arguments_that_overlap_may_not_be_written_to():
    plain, split = pair(nn.ModuleList([AddsInto()]), {"0": "cpu"})
    assert_close(split[0](*X.clone().chunk(2, 1)), plain[0](*X.clone().chunk(2, 1)))
    x = X.clone()
    with pytest.raises(ModuleError, match="overlaps another"):
        split[0](x[:, :3], x[:, 1:])
    assert torch.equal(x, X)


class Counting(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, pools=False):
        super().__init__(params, {"lr": lr, "k": 0, "pools": pools})

    @torch.no_grad()
    def step(self, closure=None):
        self.state["all"] = self.state.get("all", 0) + 1
        for group in self.param_groups:
            group["k"] += 1
            if group["pools"]:
                group["norm"] = sum(float(each.grad.norm()) for each in group["params"])
            for weight in group["params"]:
                weight.sub_(weight.grad, alpha=group["lr"] / group["k"] / self.state["all"])


def test_an_optimizers_own_counters_go_on_and_are_saved():
    models = pair(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), {"0": "cpu"})
    makers = lambda: Counting(models[0].parameters()), lambda: hetero.Optimizer(models[1], Counting)
    saved = []
    for model, make in zip(models, makers, strict=True):
        optimizer = make()
        for step in range(6):
            if step == 3:
                state, optimizer = optimizer.state_dict(), make()
                optimizer.load_state_dict(state)
            optimizer.zero_grad()
            model(X).square().mean().backward()
            optimizer.step()
        saved.append(optimizer.state_dict())
    assert saved[0] == saved[1]
    assert_close(*(dict(each.state_dict()) for each in models))


def test_an_optimizer_that_pools_over_weights_in_several_processes_is_refused():
    _, split = pair(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), {"0": "cpu"})
    optimizer = hetero.Optimizer(split, Counting, pools=True)
    split(X).sum().backward()
    with pytest.raises(SpecError, match="'norm' from all weights together"):
        optimizer.step()
