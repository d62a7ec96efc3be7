"""Modules with one habit each that splitting might break. Workers import them from here."""

import os
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from hetero import DontCast


class Pair(NamedTuple):
    first: torch.Tensor
    label: str


@dataclass(slots=True)
class Cache:
    layers: list = field(default_factory=list)
    seen: int = 0


class Does(nn.Module):
    """Runs whatever function it is given, wherever it is."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, function, *args, **kwargs):
        return function(self, *args, **kwargs)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.hidden = torch.zeros(4)
        self.settings = {"gain": 1.0}
        self.sizes = []

    def forward(self, x):
        self.hidden = torch.tanh(self.linear(x) + self.hidden) * self.settings["gain"]
        self.penalty = self.hidden.abs().sum()
        self.sizes.append(len(x))
        return self.hidden * 2


class Grows(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(0, 4))
        self.register_buffer("last", None)

    def forward(self, x):
        self.rows = torch.cat([self.rows, x])
        self.last = x.sum()
        return self.rows.mean()


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh())

    def forward(self, x, reentrant):
        return checkpoint(self.inner, x, use_reentrant=reentrant)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids).tanh())


class Reads(nn.Module):
    """A parent that uses its child's weight and attributes, as well as calling it."""

    def __init__(self):
        super().__init__()
        self.child = nn.Linear(4, 4)

    def forward(self, x):
        return self.child(x) @ self.child.weight.T / self.child.in_features


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.scale = nn.Parameter(torch.full((4,), 2.0))

    def forward(self, x):
        for layer in self.layers[:2]:
            x = layer(x).tanh()
        return self.layers[-1](x) * self.scale


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(x).tanh())


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def zoo():
    torch.manual_seed(0)
    return nn.ModuleDict(
        {
            "does": Does(),
            "remembers": Remembers(),
            "grows": Grows(),
            "noisy": nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout()),
            "checkpointed": Checkpointed(),
            "checkpointing": Checkpointed(),
            "tied": Tied(),
            "half_tied": Tied(),
            "reads": Reads(),
            "stack": Stack(),
            "divided": Stack(),
            "twice": Twice(),
            "lstm": nn.LSTM(4, 4),
            "encoder": nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
            "normed": parametrizations.weight_norm(nn.Linear(4, 4)),
            "hooked": nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Tanh()),
            "sparse": nn.Embedding(10, 4, sparse=True),
            "cast": nn.Sequential(nn.Linear(4, 4), DontCast(nn.Linear(4, 4), cast_in=True)),
            "mlp": mlp(),
        }
    )


ZOO_MAP = {
    **dict.fromkeys(["does", "remembers", "grows", "lstm", "encoder", "tied"], "cuda"),
    **dict.fromkeys(["noisy", "checkpointed", "normed", "hooked", "sparse", "cast"], "cpu"),
    "checkpointing.inner": "cpu",
    "half_tied.table": "cpu",
    "reads.child": "cuda",
    "stack.layers": "cuda",
    "divided": "cuda",
    "divided.layers.1": "cpu",
    "twice.first": "cpu",
    "mlp.0": "cpu",
    "mlp.2": "cuda",
}


class FailsToArrive(nn.Linear):
    def __setstate__(self, state):
        raise RuntimeError("not here")


def process_id(module):
    return os.getpid()


def sleep(module, seconds):
    time.sleep(seconds)
