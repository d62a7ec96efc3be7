"""Modules whose costs and sizes are known."""

import time

import torch
from torch import nn

SHARED = {}


class Sleep(nn.Module):
    """It takes time and no core."""

    def __init__(self, each_call=0.0, each_row=0.0):
        super().__init__()
        self.each_call, self.each_row = each_call, each_row

    def forward(self, x):
        time.sleep(self.each_call + self.each_row * len(x))
        return x * 2


class Dense(nn.Linear):
    def __init__(self, gives_integers=False):
        super().__init__(4, 64)
        self.gives_integers = gives_integers

    def forward(self, x):
        result = super().forward(x)
        return (result * 1e4).long() if self.gives_integers else result


class SlowBackward(nn.Module):
    def forward(self, x):
        result = x * 2
        if result.requires_grad:
            (inner := x * 1).register_hook(lambda _: time.sleep(0.02))
            result = inner * 2
        return result


class Centre(Sleep):
    """Its answer for a row depends on the others."""

    def forward(self, x):
        return super().forward(x) - x.mean(0)


class Noise(Sleep):
    def forward(self, x):
        return super().forward(x) + time.perf_counter_ns() % 1009


class Widening(nn.Module):
    """It needs a hundred times its input for a moment."""

    def forward(self, x):
        return x.repeat(1, 100)[:, :1].clone()


class Lengths(nn.Module):
    def forward(self, texts):
        return torch.tensor([[float(len(text))] for text in texts])


def tied(key):
    """Layers with the same key have the same weight."""
    layer = nn.Linear(64, 64, bias=False)
    layer.weight = SHARED.setdefault((key, layer.weight.device), layer.weight)
    return layer
