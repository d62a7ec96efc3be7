"""A model whose blocks keep their past in an object that the caller passes to each."""

import time

import torch
from torch import nn

WIDTH = 256
DEVICE_MAP = {
    **dict.fromkeys(["blocks.0", "blocks.1", "near"], "cpu"),
    **dict.fromkeys(["blocks.2", "blocks.3", "far"], "cuda"),
}


class Entry:
    value = None


class History:
    """Like a generation cache: an object for each block, in a list."""

    def __init__(self):
        self.entries = [Entry() for _ in range(4)]

    def __getitem__(self, index):
        return self.entries[index].value

    def __setitem__(self, index, value):
        self.entries[index].value = value

    def items(self):
        return [(index, each.value) for index, each in enumerate(self.entries)]

    get = __getitem__


class Block(nn.Linear):
    def __init__(self, index):
        super().__init__(WIDTH, WIDTH)
        self.index = index

    def forward(self, x, state=None):
        x = super().forward(x).tanh()
        if state is None:
            return x
        past = state.get(self.index)
        state[self.index] = x[:, None].clone() if past is None else torch.cat([past, x[:, None]], 1)
        return state[self.index].mean(1)


class Meddler(nn.Module):
    def forward(self, state, what, index):
        if what == "halve":
            state[index].mul_(0.5)
        elif what == "reshape":
            state[index].unsqueeze_(0)
        elif what == "clear and fail":
            state[index] = None
            raise ValueError("on purpose")
        elif what == "dawdle":
            time.sleep(0.6)
            return state[index] + 1
        elif what == "give":
            return state[index]
        elif what == "sum":
            return state[index].sum()
        return len(state[index])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, range(4)))
        self.near, self.far = Meddler(), Meddler()

    def forward(self, x, state=None, order=range(4)):
        for index in order:
            x = self.blocks[index](x, state)
        return x


def decoder():
    torch.manual_seed(0)
    return Decoder()


def count_held(worker):
    return len(worker.context.held)
