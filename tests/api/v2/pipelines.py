"""The pipelines that the tests of /v2 share."""

import time

import torch
from torch import nn

TORCH_NAMES = {
    "BOOL": "bool",
    "UINT8": "uint8",
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT64": "int64",
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP32": "float32",
    "FP64": "float64",
    "BYTES": "string",
}


class Shout(nn.Module):
    def forward(self, texts):
        return {
            "texts": [text.upper() for text in texts],
            "lengths": torch.tensor([*map(len, texts)]),
        }


class Nap(nn.Module):
    def forward(self, seconds):
        time.sleep(float(seconds))
        return seconds


# For each datatype, the output `FP32_out` is the input `FP32`. One worker holds everything.
ECHO = {
    "name": "echo",
    "inputs": {datatype: {"dtype": name} for datatype, name in TORCH_NAMES.items()},
    "modules": [
        *(
            {
                "name": f"{datatype}_out",
                "type": "Identity",
                "inputs": [datatype],
                "cast_in": False,
            }
            for datatype in TORCH_NAMES
        ),
        {"name": "shouted", "type": f"{__name__}:Shout", "inputs": ["BYTES"]},
        {"name": "rested", "type": f"{__name__}:Nap", "inputs": ["FP32"]},
    ],
    "outputs": [*(f"{datatype}_out" for datatype in TORCH_NAMES), "shouted", "rested"],
}
LINEAR = {
    "name": "linear",
    "inputs": {"x": {"dtype": "float32", "shape": [-1, 4]}},
    "modules": [{"name": "y", "type": "Linear", "args": {"in_features": 4, "out_features": 3}}],
    "batching": {"max_size": 8, "max_wait_ms": 5},
}
