"""The MLP 64→512→512→10 that every server runs, and the bodies that the peers exchange."""

from pathlib import Path
from typing import Any

import numpy as np
import orjson
import torch
from safetensors.torch import save_file
from torch import nn

from peers.process import WORKER_CPUS

WIDTHS = (64, 512, 512, 10)
LAYERS = ("first", "second", "logits")
MAX_BATCH = 32
HALF_BATCH = 16  # with 32 callers, one batch is computed while the other is read or answered
JSON = "application/json"
BINARY = "application/octet-stream"


def build_stages() -> list[nn.Module]:
    """The three stages, with the same weights in every process."""
    torch.manual_seed(0)
    first, second, last = (nn.Linear(*WIDTHS[index : index + 2]) for index in range(3))
    stages = [
        nn.Sequential(first, nn.ReLU()),
        nn.Sequential(second, nn.ReLU()),
        nn.Sequential(last),
    ]
    return [stage.requires_grad_(False) for stage in stages]


def build_mlp() -> nn.Module:
    return nn.Sequential(*build_stages())


class Layer(nn.Module):
    """A stage for hetero, as a user would write it."""

    def __init__(self, in_features: int, out_features: int, is_last: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        self.activation = nn.Identity() if is_last else nn.ReLU()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.activation(self.linear(x))


def write_spec(folder: Path) -> Path:
    """The same network for hetero, a stage on each of three workers."""
    modules: list[dict[str, Any]] = []
    weights = {}
    for name, (linear, *activation) in zip(LAYERS, build_stages(), strict=True):
        sizes = {"in_features": linear.in_features, "out_features": linear.out_features}
        place = {"device": "cpu", "worker": name}
        args = sizes | {"is_last": not activation}
        modules.append({"name": name, "type": "peers.mlp:Layer", "args": args, **place})
        weights |= linear.state_dict(prefix=f"{name}.linear.")
    save_file(weights, folder / "mlp.safetensors")
    spec = {
        "name": "mlp",
        "inputs": {"x": {"dtype": "float32", "shape": [-1, WIDTHS[0]]}},
        "modules": modules,
        "workers": {name: {"cpus": WORKER_CPUS} for name in LAYERS},
        "weights": "mlp.safetensors",
        "batching": {"max_size": HALF_BATCH, "max_wait_ms": 10},
    }
    path = folder / "mlp.json"
    path.write_bytes(orjson.dumps(spec))
    return path


def decode_rows(body: bytes, media_type: str) -> np.ndarray:
    """The peers take the JSON of hetero's run route, or bare float32 values."""
    if media_type == JSON:
        return np.array(orjson.loads(body)["inputs"]["x"], np.float32)
    return np.frombuffer(body, np.float32).reshape(-1, WIDTHS[0])


def encode_logits(logits: np.ndarray, media_type: str) -> bytes:
    if media_type == JSON:
        return orjson.dumps({"outputs": {"logits": logits}}, option=orjson.OPT_SERIALIZE_NUMPY)
    return logits.tobytes()


def run_stage(stage: nn.Module, rows: np.ndarray) -> np.ndarray:
    with torch.inference_mode():
        return stage(torch.from_numpy(rows)).numpy()


def split_like(merged: np.ndarray, parts: list[np.ndarray]) -> list[np.ndarray]:
    return np.split(merged, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
