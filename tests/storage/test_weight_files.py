"""Files that are given as weights, and are not whole safetensors."""

import json
import os
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file

import hetero
from hetero.errors import UnreadableError
from hetero.storage.state_dicts import fetch
from hetero.storage.tensor_file import TensorFile

STATE = {"m.weight": torch.ones(2, 2), "m.bias": torch.zeros(2)}
INDEX = {"metadata": {"total_size": 24}, "weight_map": dict.fromkeys(STATE, "a.safetensors")}


@pytest.fixture(scope="module")
def pipeline(ray_cluster):
    module = {"name": "m", "type": "Linear", "args": {"in_features": 2, "out_features": 2}}
    with hetero.Pipeline({"inputs": {"x": {"shape": [-1, 2]}}, "modules": [module]}) as pipeline:
        yield pipeline


def save_arrays(path):
    with path.open("wb") as file:
        np.savez(file, weight=np.ones(2))


FILES = {
    "torch.save": (lambda path: torch.save(STATE, path), "is a pickle.*save_file"),
    "an old torch.save": (
        lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
        "is a pickle",
    ),
    "pickle": (lambda path: path.write_bytes(pickle.dumps(STATE)), "is a pickle"),
    "npz": (save_arrays, "is a NumPy archive"),
    "index": (lambda path: path.write_text(json.dumps(INDEX, indent=2)), "sharded.*merge"),
    "folder": (lambda path: path.mkdir(), "is a folder"),
    "pipe": (os.mkfifo, "is a pipe"),
    "pointer": (
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"),
        "Git LFS pointer.*git lfs pull",
    ),
    "empty": (lambda path: path.touch(), "is empty"),
    "cut in the length": (lambda path: path.write_bytes(save(STATE)[:5]), "truncated after 5"),
    "cut in the header": (lambda path: path.write_bytes(save(STATE)[:30]), "truncated after 30"),
    "cut in the data": (lambda path: path.write_bytes(save(STATE)[:-1]), "is truncated"),
    "text": (lambda path: path.write_text("<html>Not found</html>"), "not a readable safetensors"),
    "absent": (lambda path: None, "No such file"),
}


@pytest.mark.parametrize(("write", "message"), FILES.values(), ids=FILES)
def test_what_was_given_is_named(pipeline, tmp_path, write, message):
    path = tmp_path / "weights"
    write(path)
    with pytest.raises(UnreadableError, match=message) as caught:
        pipeline.load_weights(path)
    assert str(path) in str(caught.value)
    assert "header too large" not in str(caught.value)


def test_a_file_that_is_replaced_while_it_is_read_is_refused(tmp_path):
    save_file(STATE, tmp_path / "weights")
    file = TensorFile(tmp_path / "weights")
    save_file({"a": torch.ones(9), **STATE}, tmp_path / "next")
    (tmp_path / "next").replace(tmp_path / "weights")
    with pytest.raises(UnreadableError, match="changed while it was being read"):
        fetch(file)
