"""A module with a `device_map` behind a real server."""

from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import load
from torch import nn
from torch.testing import assert_close

from tests.api.support import assert_error, one_module

ARGS = {"d_model": 8, "nhead": 2, "dim_feedforward": 16, "batch_first": True}


def split_spec(type_name, args, device_map):
    spec = one_module(type_name, args, name="split", shape=(-1, 3, 8), fallback="cpu")
    spec["modules"][0]["device_map"] = device_map
    return spec | {"batching": {"max_size": 8}}


def test_it_is_served_in_batches_and_the_page_shows_its_parts(rest_server, http, client):
    rest_server.create(split_spec("TransformerEncoderLayer", ARGS, {"linear1": "cuda"}))
    try:
        plain = nn.ModuleDict({"y": nn.TransformerEncoderLayer(**ARGS)}).eval()
        plain.load_state_dict(load(http.get("/v1/pipelines/split/weights").content))
        requests = torch.randn(40, 1, 3, 8)
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(lambda x: client.run("split", {"x": x})["y"], requests))
        assert_close(torch.cat(answers), plain["y"](requests[:, 0]).detach())
        page = http.get("/status").text
        assert "y.linear1" in page and "y → y/cuda" in page and "y/cuda → y" in page
    finally:
        http.delete("/v1/pipelines/split")


def test_a_users_type_still_needs_the_operators_leave(http):
    spec = split_spec("tests.own_models.models:Ranker", {}, {"tower": "cuda"})
    assert_error(http.post("/v1/pipelines", json=spec), 403, "--allow-import")
