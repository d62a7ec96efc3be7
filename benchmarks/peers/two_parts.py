"""A text classifier of two equal parts: as a user's own model, and as the modules of a spec."""

from typing import Any

from torch import Tensor, nn

WORDS, WIDTH, CLASSES = 1000, 256, 4
ONE_THREAD = {"cpus": 0.25}


class Front(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Embedding(WORDS, WIDTH), *_blocks())


class Back(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks, self.head = nn.Sequential(*_blocks()), nn.Linear(WIDTH, CLASSES)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.head(self.blocks(hidden).mean(1))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.front, self.scores = Front(), Back()

    def forward(self, ids: Tensor) -> Tensor:
        return self.scores(self.front(ids))


def as_own_model() -> dict[str, Any]:
    model = {"name": "scores", "type": f"{__name__}:Classifier", "inputs": "ids"}
    return _spec(
        "own", [model | {"device_map": {"front": "cpu", "scores": "cuda"}, "overlap": True}]
    )


def as_modules() -> dict[str, Any]:
    front = {"name": "front", "type": f"{__name__}:Front", "inputs": "ids"}
    return _spec(
        "listed", [front, {"name": "scores", "type": f"{__name__}:Back", "device": "cuda"}]
    )


def _blocks() -> list[nn.Module]:
    return [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(2)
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
