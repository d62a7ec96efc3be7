"""Modules that keep something beside their weights."""

import random
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


@dataclass
class Meter:
    count: int = 0


class Warming(nn.Linear):
    """Its output depends on its number of training forwards, which it counts in one of six ways."""

    def __init__(self, how="attribute"):
        super().__init__(2, 1)
        self.how = how
        self.steps, self.meter, self.array = 0, Meter(), np.zeros(1)
        self.nested, self.recent, self.counter = {"seen": [[]]}, deque(maxlen=99), Counter()
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def count(self, more):
        self.steps += more and self.how == "attribute"
        self.meter.count += more and self.how == "helper"
        self.array += more and self.how == "array"
        self.seen += more and self.how == "buffer"
        if more and self.how == "containers":
            self.nested["seen"][0].append(1)
            self.recent.append((1, "a"))
            self.counter["steps"] += 1
        if more and self.how == "late":
            self.late = Meter(getattr(self, "late", Meter()).count + 1)
        contained = len(self.nested["seen"][0]) + len(self.recent) + self.counter["steps"]
        others = self.meter.count + getattr(self, "late", Meter()).count + contained
        return self.steps + float(self.array[0]) + float(self.seen) + others

    def forward(self, x):
        factor = 1 + self.count(self.training) / 10
        if x.isnan().any():
            raise ValueError("a bad batch")
        return super().forward(x) * factor


class WithExtraState(Warming):
    def __init__(self, as_tensor=False):
        super().__init__()
        self.as_tensor = as_tensor

    def get_extra_state(self):
        return torch.tensor(self.steps) if self.as_tensor else {"steps": self.steps, "on": (1, "a")}

    def set_extra_state(self, state):
        self.steps = int(state if self.as_tensor else state["steps"])


class Noisy(nn.Linear):
    def __init__(self, source="global"):
        super().__init__(2, 1)
        self.source = source
        with torch.no_grad():
            self.bias.fill_(np.random.rand() + random.random())
        self.own = np.random.default_rng(0)

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        if self.source == "system":
            return super().forward(x) * (1 + 9 * random.SystemRandom().random())
        return super().forward(x) * (1 + np.random.rand() + random.random() + self.own.random())


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.ones = None

    def forward(self, x):
        if self.ones is None:
            self.ones = torch.ones(2)
        return super().forward(x * self.ones)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total += x.sum(0)
        return x + self.total


class Clamping(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x):
        if self.training:
            self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def spec_of(kind, workers=None, module=None, **args):
    return {
        "inputs": {"x": {"shape": [-1, 2]}},
        "modules": [
            {"name": "m", "type": f"{__name__}:{kind.__name__}", "args": args, **(module or {})},
            {"name": "cost", "type": "L1Cost"},
        ],
        "outputs": ["m"],
        "loss": "cost",
        "optimizer": {"type": "SGD", "args": {"lr": 0.01, "momentum": 0.9}},
        "workers": workers or {},
    }
