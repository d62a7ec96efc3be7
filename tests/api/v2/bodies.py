"""Request bodies built by hand, so that they can be wrong in ways that no client allows."""

import json

HEADER_LENGTH = "Inference-Header-Content-Length"


def tensor(**changes):
    """The input of the pipeline `linear`. A change to None leaves that key out."""
    entry = {"name": "x", "datatype": "FP32", "shape": [2, 4], "data": [*range(8)]} | changes
    return {key: value for key, value in entry.items() if value is not None}


def binary_tensor(size, **changes):
    return tensor(data=None, parameters={"binary_data_size": size}, **changes)


def request(*inputs, **fields):
    return json.dumps({"inputs": inputs, **fields}).encode()
