"""A pipeline with markup in the one place where a spec allows it: the key of a result."""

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
