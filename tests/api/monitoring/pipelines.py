"""Pipelines that are hard to show. The key of a result is the one place that allows markup."""

from torch import nn

MARKUP = "<img src=x onerror=alert(1)>"


class Label(nn.Module):
    def forward(self, x):
        return {MARKUP: x}


MARKED_UP = {
    "name": "marked-up",
    "inputs": {"x": {"dtype": "float32"}},
    "modules": [{"name": "a", "type": f"{__name__}:Label"}],
    "outputs": [f"a.{MARKUP}"],
}

LONG, JAPANESE = "W" * 100, "日本語のとても長いモジュールの名前" * 5
UNWIELDY = {
    "name": "名前" * 30,
    "inputs": {"x": {"dtype": "float32"}},
    "modules": [
        {"name": LONG, "type": "ReLU", "worker": "w" * 80},
        {"name": JAPANESE, "type": "ReLU", "inputs": ["x"], "worker": "作業者" * 10},
        {"name": "sum", "type": "Add", "inputs": [LONG, JAPANESE], "worker": "w" * 80},
        *({"name": f"layer{n}", "type": "ReLU", "worker": "w" * 80} for n in range(30)),
    ],
    "outputs": ["layer29", JAPANESE],
}
