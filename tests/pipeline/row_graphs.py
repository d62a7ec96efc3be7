"""Random chains of layers that may or may not mix rows, and modules of a user's own that do."""

import random as pythons_random

import torch
from torch import nn


def own(name):
    return f"{__name__}:{name}"


class Along(nn.Module):
    """Combines elements along one axis, in a way that keeps the shape."""

    def __init__(self, how, dim):
        super().__init__()
        self.how, self.dim = how, dim

    def forward(self, x):
        match self.how:
            case "centre":
                return x - x.mean(self.dim, keepdim=True)
            case "faintly":
                return x + 1e-4 * x.mean(self.dim, keepdim=True)
            case "cumsum":
                return x.cumsum(self.dim)
            case "peak":
                return x / (1 + x.abs().amax(self.dim, keepdim=True))
            case "size":
                return x / x.size(self.dim)


class Gated(nn.Module):
    """Mixes no rows for as long as its gate is at zero."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.gate * x.mean(0)


class Bookkeeper(nn.Module):
    """Keeps rows apart, but changes all it can. `Audit` reads that off the last one built."""

    latest = None

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.counted_in_a_weight = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.register_buffer("counted_in_place", torch.zeros(()))
        self.register_buffer("counted_anew", torch.zeros(()))
        self.counted, self.listed, self.draws = 0, [], []
        self.generator = torch.Generator().manual_seed(1)
        pythons_random.seed(1)
        Bookkeeper.latest = self

    def forward(self, x):
        self.counted_in_a_weight.data.add_(len(x))
        self.counted_in_place += len(x)
        self.counted_anew = self.counted_anew + len(x)
        self.counted += len(x)
        self.listed += [None] * len(x)
        for _ in x:
            own_draw = torch.rand((), generator=self.generator).item()
            self.draws.append([own_draw, pythons_random.random()])
        return x * self.weight


class Audit(nn.Module):
    def forward(self, x):
        kept = Bookkeeper.latest
        counts = [kept.counted_in_a_weight, kept.counted_in_place, kept.counted_anew]
        counts = [*map(int, counts), kept.counted, len(kept.listed)]
        return {"counts": counts, "draws": kept.draws}


def audit_after(rows):
    """What `Audit` says once so many rows have really been through."""
    generator, pythons = torch.Generator().manual_seed(1), pythons_random.Random(1)
    draws = [[torch.rand((), generator=generator).item(), pythons.random()] for _ in range(rows)]
    return {"counts": [rows] * 5, "draws": draws}


class Noisy(nn.Module):
    """Keeps rows apart, with every usual kind of randomness."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        self.lstm = nn.LSTM(4, 4, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        x = nn.functional.dropout(self.lstm(self.layer(x))[0], 0.5, self.training)
        x = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3 * self.training)
        return x + torch.randn_like(x) * self.training


class CentredInTraining(nn.Module):
    def forward(self, x):
        return x - x.mean(0) if self.training else x


class MixedInBackward(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 0) - x.roll(1, 0).detach()


class MaskedMean(nn.Module):
    def forward(self, scores, labels):
        return nn.functional.cross_entropy(scores, labels)


def random_chain(rng, name, source, with_own_modules):
    """The shape of a row, and modules. All sizes are 4, so any axis can pass for any other."""
    rank = rng.randint(1, 3)
    shape, modules, value = [4] * (rank - 1), [], source

    def add(kind, inputs=None, pick="", **args):
        nonlocal value
        module = {"name": f"{name}_{len(modules)}", "type": kind, "args": args}
        modules.append(module | {"inputs": inputs or [value]})
        value = module["name"] + pick

    order = rng.sample(range(rank), rank)
    add("Permute", dims=order)
    for _ in range(rng.randint(1, 2)):
        dim = rng.randrange(-rank, rank)
        has_features = order[-1] != 0  # else a fixed size would fit only four rows
        match rng.randrange(9 if with_own_modules else 6):
            case 0:
                add("Softmax", dim=dim)
            case 1 if has_features:
                add("Linear", in_features=4, out_features=4)
            case 2 if has_features:
                add("GRU", pick=".0", input_size=4, hidden_size=4, batch_first=rng.random() < 0.5)
            case 3 if rank > 1:
                add("AvgPool1d", kernel_size=3, stride=1, padding=1)
            case 4 if rank > 1:
                before = value
                add("Flatten", start_dim=0, end_dim=1)
                add("Softmax", dim=rng.choice([0, -1]))
                add("ViewAs", [value, before])
            case 5 if rank > 1 and order[1] != 0:
                add("BatchNorm1d", num_features=4, track_running_stats=rng.random() < 0.5)
            case 6 | 7 | 8:
                how = rng.choice(["centre", "faintly", "cumsum", "peak", "size"])
                add(own("Along"), how=how, dim=dim)
            case _:
                add("Tanh")
    add("Permute", dims=[order.index(axis) for axis in range(rank)])
    return shape, modules
