"""A text classifier of two equal parts: as a user's own model, and as the modules of a spec."""

import time
from typing import Any

import torch
from torch import Tensor, nn

WORDS, CLASSES = 1000, 4
ONE_THREAD = {"cpus": 0.25}


class Front(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Embedding(WORDS, width), *_blocks(width))


class Back(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.blocks, self.head = nn.Sequential(*_blocks(width)), nn.Linear(width, CLASSES)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.head(self.blocks(hidden).mean(1))


class Classifier(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.front, self.scores = Front(width), Back(width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.scores(self.front(ids))


class Waiting(nn.Linear):
    """Stands in for a part on a GPU: forward and backward each take 1 ms a row, and no core."""

    def forward(self, x: Tensor) -> Tensor:
        return _Wait.apply(super().forward(x))


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        time.sleep(len(x) / 1000)
        return x.clone()

    backward = forward


def two_waiting() -> nn.Module:
    return nn.Sequential(Waiting(CLASSES, CLASSES), Waiting(CLASSES, CLASSES))


def as_stand_ins() -> dict[str, Any]:
    model = {"name": "scores", "type": f"{__name__}:two_waiting", "inputs": "x", "overlap": True}
    spec = _spec("waiting", [model | {"device_map": {"0": "cpu", "1": "cuda"}}])
    return spec | {"inputs": {"x": {"shape": [-1, CLASSES]}, "label": {"dtype": "int64"}}}


def as_own_model(width: int) -> dict[str, Any]:
    model: dict[str, Any] = {"name": "scores", "type": f"{__name__}:Classifier", "inputs": "ids"}
    model["args"] = {"width": width}
    return _spec(
        "own", [model | {"device_map": {"front": "cpu", "scores": "cuda"}, "overlap": True}]
    )


def as_modules(width: int) -> dict[str, Any]:
    front = {"name": "front", "type": f"{__name__}:Front", "inputs": "ids"}
    back = {"name": "scores", "type": f"{__name__}:Back", "device": "cuda"}
    return _spec("listed", [part | {"args": {"width": width}} for part in (front, back)])


def _blocks(width: int) -> list[nn.Module]:
    return [
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(2)
    ]


def _spec(name: str, modules: list[dict[str, Any]]) -> dict[str, Any]:
    loss = {"name": "error", "type": "CrossEntropyLoss", "inputs": ["scores", "label"]}
    return {
        "name": name,
        "fallback": "cpu",
        "inputs": {"ids": {"dtype": "int64", "shape": [-1, -1]}, "label": {"dtype": "int64"}},
        "modules": [*modules, loss],
        "outputs": ["scores"],
        "loss": "error",
        "optimizer": {"type": "SGD", "args": {"lr": 0.01}},
        "workers": {"cpu": ONE_THREAD, "cuda": ONE_THREAD},
        "batching": {"max_size": 16},
    }
