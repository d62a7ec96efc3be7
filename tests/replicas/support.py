"""Models with every kind of gradient, and what the tests ask of their replicas."""

import psutil
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from hetero.worker.state.weights import Weights

WORDS = 40
RARE = WORDS - 1  # only a micro-batch with this id takes the branch
RAISES = WORDS - 2  # with this id, backward raises at its very end


class Motley(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, 4, sparse=True)
        self.rare_table = nn.Embedding(WORDS, 4, sparse=True)
        self.undeclared = nn.Parameter(torch.randn(WORDS, 4))  # sparse, but dense on the branch
        self.twice = nn.Linear(4, 4)
        self.rare = nn.Linear(4, 4)
        self.never = nn.Linear(4, 4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.transposed = nn.Parameter(torch.randn(4, 4).t())
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        x = self.table(ids) + functional.embedding(ids, self.undeclared, sparse=True)
        if x.requires_grad and (ids == RAISES).any():
            x.register_hook(lambda gradient: 1 / 0)
        for _ in range(2):  # each of these backwards adds to the gradient by itself
            x = checkpoint(self.twice, x, use_reentrant=x.requires_grad).tanh()
        if (is_rare := (ids == RARE)[:, None]).any():
            x = x + is_rare * (self.rare(x) + self.rare_table(ids) + self.undeclared[0])
        return self.head(self.frozen(x) @ self.transposed)


def motley_spec(replicas, **worker):
    return {
        "name": "motley",
        "dtype": "float64",
        "inputs": {"ids": {"dtype": "int64", "shape": [-1]}, "y": {"dtype": "float64"}},
        "modules": [
            {"name": "model", "type": f"{__name__}:Motley", "inputs": ["ids"]},
            {"name": "error", "type": "MSELoss", "inputs": ["model", "y"]},
        ],
        "outputs": ["model"],
        "loss": "error",
        "optimizer": {"type": "Adagrad", "args": {"lr": 0.1, "lr_decay": 0.5}},
        "workers": {"cpu": {"replicas": replicas, **worker}},
    }


def batch(seed, last=None, rows=12):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(RAISES, (rows,), generator=generator)
    ids[-1] = last or (RARE if seed % 3 == 1 else 0)
    return {"ids": ids, "y": torch.randn(rows, 1, generator=generator).double()}


def plain_motley(pipeline):
    holder = nn.ModuleDict({"model": Motley()}).double()
    holder.load_state_dict(pipeline.state_dict())
    return holder


def assert_same_bits(one, other):
    assert_close(one, other, rtol=0, atol=0)


def assert_identical(pipeline):
    for group in pipeline.driver.replicas:
        for part in (Weights.parameters, Weights.buffers):
            first, *others = pipeline.driver.call_each(group, part)
            assert_same_bits(others, [first] * len(others))


def host_of(worker):
    return worker.context.host


def listening(_worker):
    """To be called on a worker."""
    sockets = psutil.Process().net_connections()
    return {tuple(found.laddr) for found in sockets if found.status == psutil.CONN_LISTEN}


def before_next_sum(pipeline, action):
    """Once: when the early buckets have gone, and the replicas are about to wait for the rest."""
    replicas = pipeline.state_manager.workers.replicas

    def sum_gradients():
        del replicas.sum_gradients
        action()
        replicas.sum_gradients()

    replicas.sum_gradients = sum_gradients
