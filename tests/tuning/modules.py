"""Modules whose costs and sizes are known."""

import math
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


class Picky(nn.Module):
    """It takes half the time for each kind of arithmetic that it `likes`, and else twice."""

    def __init__(self, likes=(), picks=False):
        super().__init__()
        self.linear, self.likes, self.picks = nn.Linear(4, 64), likes, picks

    def forward(self, x):
        kinds = {
            "dtype": self.linear.bias.dtype is torch.bfloat16,
            "autocast": torch.is_autocast_enabled("cpu"),
            "quantize": hasattr(self.linear, "weight_int8"),
        }
        used = [kind for kind in kinds if kinds[kind]]
        time.sleep(0.02 * math.prod(0.5 if kind in self.likes else 2 for kind in used))
        return (self.linear(x) * 1e4).long() if self.picks else self.linear(x)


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
