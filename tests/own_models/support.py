import torch
from torch import nn

from tests.own_models import models

TYPE = "tests.own_models.models:{}"


def ranker_spec(device_map=models.RANKER_MAP, args=None, **fields):
    model = {"name": "model", "type": TYPE.format("Ranker"), "inputs": ["ids", "features"]}
    return {
        "name": "ranker",
        "fallback": "cpu",
        "inputs": {
            "ids": {"dtype": "int64", "shape": [-1, 2], "columns": ["a", "b"]},
            "features": {"shape": [-1, 4], "columns": "f0:f3"},
            "label": {"shape": [-1, 1]},
        },
        "modules": [
            model | {"device_map": device_map, "args": args or {}},
            {"name": "error", "type": "MSELoss", "inputs": ["model", "label"]},
        ],
        "outputs": ["model"],
        "loss": "error",
        "optimizer": {"type": "SGD", "args": {"lr": 0.01, "momentum": 0.9}},
    } | fields


def one_module_spec(kind, device_map, args=None, dtype="float32", **fields):
    module = {"name": "model", "type": TYPE.format(kind), "device_map": device_map}
    return {
        "fallback": "cpu",
        "inputs": {"x": {"dtype": dtype}},
        "modules": [module | {"args": args or {}}],
    } | fields


def batch(seed, rows=64, command=None):
    """Only some of its micro-batches have an odd id, and so take the model's branch."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(models.WORDS // 2, (rows, 2), generator=generator) * 2
    ids[torch.randint(rows, (3,), generator=generator), 0] += 1
    features = torch.randn(rows, 4, generator=generator)
    if command is not None:
        features[-1, 0] = 100 + command
    return {"ids": ids, "features": features, "label": torch.randn(rows, 1, generator=generator)}


def inputs_of(batch):
    return {name: batch[name] for name in ("ids", "features")}


def plain_ranker(pipeline, **args):
    """With the pipeline's weights, under the model's own names."""
    holder = nn.ModuleDict({"model": models.Ranker(**args)})
    holder.load_state_dict({k: v for k, v in pipeline.state_dict().items() if "halves" not in k})
    return holder["model"].eval()
