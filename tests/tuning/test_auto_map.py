"""`distribute(model, "auto")`."""

import copy

import pytest
import torch
from torch import nn

import hetero
from hetero.errors import PlacementError, SpecError

KIB = 1024


class Tower(nn.Module):
    """A table of 256 KiB, and layers of 64 KiB."""

    def __init__(self, layers=4, is_tied=False):
        super().__init__()
        self.table = nn.Embedding(512, 128)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(128, 128, bias=False), nn.Tanh()) for _ in range(layers)
        )
        self.head = nn.Linear(128, 512, bias=False) if is_tied else nn.Identity()
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        hidden = self.table(ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


def auto(model, max_memory, **options):
    return hetero.auto_device_map(model, max_memory, in_process=True, **options)


def test_a_model_that_fits_moves_whole():
    assert auto(Tower(), {"cuda": "1MiB"}) == {"": "cuda"}
    assert auto(Tower(), {"cpu": "1MiB"}) == {"": "cpu"}


def test_the_table_leaves_first():
    with torch.device("meta"):
        device_map = auto(Tower(), {"cuda": 300 * KIB})
    assert (device_map["table"], device_map["layers"]) == ("cpu", "cuda")
    assert "gain more there" in device_map.explain()


def test_an_optimizer_needs_room():
    device_map = auto(Tower(), {"cuda": 750 * KIB}, optimizer=torch.optim.AdamW)
    held = [each.bytes for each in device_map.choices if each.device == "cuda" and each.bytes]
    assert held == [320 * KIB] * 2  # five copies, at the peak of its foreach form
    with pytest.raises(SpecError, match="optimizer is 'Adm'"):
        auto(Tower(), None, optimizer="Adm")


def test_gpus_share_the_layers_and_a_tied_weight_stays_whole():
    device_map = auto(Tower(8, is_tied=True), {0: 512 * KIB, 1: 512 * KIB})
    assert set(device_map.values()) == {"cuda", "cuda:1"}
    assert device_map["table"] == device_map["head"]


def test_torchs_own_layers_and_a_transformers_blocks_are_not_cut():
    from transformers import GPT2Config, GPT2LMHeadModel

    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    assert set(auto(nn.TransformerEncoder(layer, 2), {"cuda": 128 * KIB})) == {
        "layers.0",
        "layers.1",
    }
    model = GPT2LMHeadModel(GPT2Config(vocab_size=4096, n_embd=64, n_layer=3, n_head=2))
    device_map = auto(model, {"cuda": 400 * KIB})
    assert [device_map[f"transformer.h.{n}"] for n in range(3)].count("cuda") == 2
    assert device_map["lm_head"] == device_map["transformer.wte"] == "cpu"


def test_the_models_own_weights_are_counted_and_explained():
    model = Tower(layers=1)
    model.positions = nn.Parameter(torch.zeros(1024, 128))  # 512 KiB
    assert auto(model, {"cuda": "1MiB"}) == {"": "cuda"}
    cut = auto(model, {"cuda": 400 * KIB})
    assert "" not in cut and cut["table"] == "cuda"
    assert cut.choices[-1].module == "positions" and "stays in your process" in cut.explain()
    with pytest.raises(PlacementError, match=r"'positions' fits nowhere: it needs 512\.0 KiB"):
        auto(model, {"cuda": 400 * KIB, "cpu": 400 * KIB})


def test_a_refusal_leaves_the_model_as_it_was():
    model = Tower()
    with pytest.raises(PlacementError, match=r"'table' fits nowhere: it needs 256\.0 KiB"):
        hetero.distribute(model, "auto", max_memory={"cuda": 200 * KIB, "cpu": 200 * KIB})
    with pytest.raises(SpecError, match="only guide the device map 'auto'"):
        hetero.distribute(model, {"table": "cpu"}, max_memory={"cuda": 1})
    assert hetero.workers(model) == []


def test_it_computes_as_the_plain_model_does():
    plain, ids = Tower(is_tied=True), torch.arange(6)
    limits = {"cuda": 130 * KIB, "cuda:1": 130 * KIB}
    model = hetero.distribute(
        copy.deepcopy(plain), "auto", "cpu", max_memory=limits, in_process=True
    )
    assert {each["declared_device"] for each in hetero.workers(model)} == {"cpu", *limits}
    for each in (plain, model):
        each(ids).square().sum().backward()
    for found, expected in zip(hetero.gather(model).parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad)
