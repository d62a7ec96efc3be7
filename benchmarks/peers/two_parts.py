"""A text classifier of two equal parts: as a user's own model, and as the modules of a spec."""

from typing import Any

from torch import Tensor, nn

WORDS, WIDTH, CLASSES = 1000, 256, 4
BLOCK = {"d_model": WIDTH, "nhead": 4, "dim_feedforward": 1024, "dropout": 0.0, "batch_first": True}
ONE_THREAD = {"cpus": 0.25}


class Head(nn.Linear):
    def __init__(self) -> None:
        super().__init__(WIDTH, CLASSES)

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden.mean(1))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.first = nn.TransformerEncoderLayer(**BLOCK)
        self.second = nn.TransformerEncoderLayer(**BLOCK)
        self.head = Head()

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.second(self.first(self.words(ids))))


def as_own_model() -> dict[str, Any]:
    device_map = {"words": "cpu", "first": "cpu", "second": "cuda", "head": "cuda"}
    model = {"name": "scores", "type": f"{__name__}:Classifier", "device_map": device_map}
    return _spec("own", [model | {"inputs": "ids"}])


def as_modules() -> dict[str, Any]:
    table = {"num_embeddings": WORDS, "embedding_dim": WIDTH}
    return _spec(
        "listed",
        [
            {"name": "words", "type": "Embedding", "args": table, "inputs": "ids"},
            {"name": "first", "type": "TransformerEncoderLayer", "args": BLOCK},
            {"name": "second", "type": "TransformerEncoderLayer", "args": BLOCK, "device": "cuda"},
            {"name": "scores", "type": f"{__name__}:Head"},
        ],
    )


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
