"""Modules of a user's own, which specs name as `tests.pipeline.modules:Name`."""

import os
import time
from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn

Pair = namedtuple("Pair", "low high")


def own(name):
    return f"{__name__}:{name}"


@dataclass
class Summary:
    pair: Pair
    note: str
    nothing: None = None


class Summarize(nn.Module):
    def forward(self, x):
        return Summary(Pair(x - 1, x * 2), "as is")


class Halves(nn.Module):
    def forward(self, x):
        return {"sine": x.sin(), "cosine": x.cos()}


class First(nn.Module):
    def forward(self, used, ignored):
        return used * 3


class DoubleInPlace(nn.Module):
    def forward(self, x):
        return x.mul_(2)


class Facts(nn.Module):
    def forward(self, x):
        return {"pid": os.getpid(), "threads": torch.get_num_threads(), "training": self.training}


class Sparsify(nn.Module):
    def __init__(self, compressed=False):
        super().__init__()
        self.compressed = compressed

    def forward(self, x):
        return x.to_sparse_csr() if self.compressed else x.to_sparse()


class Moody(nn.Module):
    """Passes its input on, unless the first element is one of these orders."""

    RAISE, DIE, HANG, DAWDLE, RAISE_IN_BACKWARD, OVERFLOW = range(1001, 1007)

    def forward(self, x):
        order = x.flatten()[0].item()
        if order == self.RAISE:
            raise ValueError("not in the mood\nand a second line")
        if order == self.DIE:
            os._exit(1)
        if order in (self.HANG, self.DAWDLE):
            time.sleep(3600 if order == self.HANG else 0.5)
        result = x * (torch.inf if order == self.OVERFLOW else 1)
        if order == self.RAISE_IN_BACKWARD and result.requires_grad:
            result.register_hook(lambda gradient: 1 / 0)
        return result


class Obey(nn.Module):
    """`x`, by way of a `Moody` that takes its order from another input."""

    def forward(self, x, order):
        ordered = torch.cat([order.flatten()[:1].to(x.dtype), x.flatten()])
        return Moody()(ordered)[1:].view_as(x)


class Held(nn.Module):
    """Waits for as long as a file exists."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def forward(self, x):
        while os.path.exists(self.path):
            time.sleep(0.01)
        return x.sum()


def doubled(x):
    return x.numpy() * 2


class Cramped(nn.Linear):
    """Fails as a GPU would that has room for eight rows."""

    def forward(self, x):
        if len(x) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(x)
