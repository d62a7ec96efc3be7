"""Types of a user's own, for specs to name."""

import torch
from torch import nn

TIED = nn.Parameter(torch.ones(4))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = TIED

    def forward(self, x):
        return x * self.weight


class Raises(nn.Module):
    def forward(self, x):
        raise SystemExit("forward ran outside an actor")


class NeedsValues(nn.Identity):
    def __init__(self):
        super().__init__()
        self.width = int(torch.ones(3).sum())


def mlp(width):
    return nn.Sequential(nn.Linear(width, width), nn.Dropout())


def not_a_module():
    return 3
