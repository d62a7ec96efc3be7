"""Modules that the test servers let REST specs name."""

import time
from os import system  # noqa: F401  (imported, not defined: a spec must not reach it)
from pathlib import Path

import torch
from torch import nn
from torch.nn import Linear  # noqa: F401


class Gate(nn.Module):
    """Writes down each batch, and holds it for as long as the file `closed` is in the folder.

    It refuses a batch with a negative number in it.
    """

    def __init__(self, folder, seconds=0):
        super().__init__()
        self.seconds = seconds
        self.folder = Path(folder)

    def forward(self, x):
        if not x.is_meta:
            with (self.folder / "batches").open("a") as batches:
                print(x[:, 0].tolist(), file=batches)
            while (self.folder / "closed").exists():
                time.sleep(0.01)
            time.sleep(self.seconds)
            if (x < 0).any():
                raise ValueError("no negative numbers")
        return x * 2


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(0)


class FailsInWorker(nn.Module):
    """Passes every check on the meta device, and cannot be built for real while `marker` exists."""

    def __init__(self, marker):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        if not self.weight.is_meta and Path(marker).exists():
            raise RuntimeError("the marker is there")

    def forward(self, x):
        return x * self.weight


class HeldAtStart(nn.ReLU):
    """A worker cannot finish building it while `marker` exists."""

    def __init__(self, marker):
        super().__init__()
        while Path(marker).exists():
            time.sleep(0.01)


def make_relu():
    return nn.ReLU()


an_instance = nn.ReLU()


def shifted(x, by=0.0):
    return x.numpy(force=True) + by
