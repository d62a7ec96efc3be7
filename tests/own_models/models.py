"""Models as users write them, which a spec names by `tests.own_models.models:Name`."""

import copy
import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, WORDS = 48, 50


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.2))

    def forward(self, x, command=0):
        if command == 1:
            raise ValueError("the tower was told to fail")
        if command == 2:
            print("a word from the tower")
        if command == 3:
            time.sleep(0.3)
        return self.layers(x)


class Ranker(nn.Module):
    """A loop, a branch on data, a tower that is called often, a tie, and a weight read directly."""

    def __init__(self, recomputes=None):
        super().__init__()
        self.tables = nn.ModuleDict({name: nn.Embedding(WORDS, WIDTH) for name in ("a", "b")})
        self.mix = nn.Linear(4, WIDTH)
        self.tower = Tower()
        self.words = nn.Linear(WIDTH, WORDS, bias=False)
        self.words.weight = self.tables["a"].weight
        self.head = nn.Linear(WORDS, 1)
        self.recomputes = recomputes

    def forward(self, ids, features):
        command = int(features[:, 0].max()) - 100
        hidden = self.mix(features.clamp(max=5))
        for column, table in enumerate(self.tables.values()):
            hidden = hidden + table(ids[:, column])
        if command == 4:
            self.first = hidden
        for _ in range(2):
            if self.recomputes is None:
                hidden = self.tower(hidden, command)
            else:
                hidden = checkpoint(self.tower, hidden, use_reentrant=self.recomputes)
        if (is_odd := ids[:, 0] % 2 == 1).any():
            hidden = torch.where(is_odd[:, None], self.tower(hidden), hidden)
        if command == 4:
            hidden = hidden + self.first
        hidden = functional.linear(hidden, self.tower.layers[0].weight)
        return self.head(self.words(hidden) / 8)


RANKER_MAP = {"tables": "cpu", "words": "cpu", "tower": "cuda"}


class Meeting(nn.Module):
    """Notes in a file when each of its calls began and ended."""

    def __init__(self, log):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.log = log

    def forward(self, x):
        began = time.time()
        time.sleep(0.05)
        with Path(self.log).open("a") as file:
            print(os.getpid(), began, time.time(), file=file)
        return x * self.scale


class Halves(nn.Module):
    def __init__(self, log):
        super().__init__()
        self.first, self.second = Meeting(log), Meeting(log)

    def forward(self, x):
        return self.second(self.first(x))


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(self.inner(self.inner(x)))


class Tagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.words = nn.EmbeddingBag(9, 4, sparse=True), nn.Embedding(9, 4)

    def forward(self, tags):
        words = self.words(tags)
        return self.bags(tags) + (words * self.words(tags)).values().sum(0)


class Initialized(nn.Module):
    """Each way to give a weight its first values. Each has some after it that draw too."""

    def __init__(self, rows=100):
        super().__init__()
        self.table = nn.Embedding(rows, 37, padding_idx=3)
        self.drawn = nn.ParameterList([torch.randn(40, 40) * 0.02])
        self.truncated = nn.Linear(40, 41)
        self.orthogonal = nn.Linear(40, 42)
        self.stack = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 2
        )
        self.recurrent = nn.LSTM(20, 20)
        self.online = nn.Linear(40, 43)
        self.target = copy.deepcopy(self.online)
        self.by_numpy = nn.Linear(40, 43)
        self.rates = [each.item() for each in torch.linspace(0, 1, 3)]
        nn.init.trunc_normal_(self.truncated.weight, std=1.0)
        nn.init.orthogonal_(self.orthogonal.weight)
        self.by_numpy.weight.data = torch.from_numpy(self.online.weight.detach().numpy() * 2)
        self.register_buffer("noise", torch.rand(5))


class Large(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.first, self.second = nn.Embedding(rows, 256), nn.Embedding(rows, 256)
        self.apply(lambda each: hasattr(each, "weight") and nn.init.uniform_(each.weight))

    def forward(self, ids):
        return self.first(ids) + self.second(ids)


class Entangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.others = [self.first]

    def forward(self, x):
        return self.second(x)
