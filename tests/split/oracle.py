"""Comparisons of a split model with the same model in one process."""

import torch
from torch.testing import assert_close


def gradients(model):
    return {
        name: None if each.grad is None else each.grad.to_dense().clone()
        for name, each in model.named_parameters()
    }


def assert_alike(split, plain, run):
    """`run(model, x)` gives the same result, and the same gradients of `x` and of every weight."""
    outcomes = []
    for model in (split, plain):
        torch.manual_seed(1)
        model.zero_grad()
        x = torch.randn(5, 4, requires_grad=True)
        result = run(model, x)
        result.square().sum().backward()
        outcomes.append((result, x.grad, gradients(model), torch.rand(1)))
    assert_close(*outcomes)
    assert any(each is not None for each in outcomes[0][2].values())
