"""Autocast and the tables' update beside plain torch on the same device, which may be the CPU."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero

WIDTH, ROWS, TABLES = 32, 5000, ("users", "films", "shops")


def linear(name):
    return {"name": name, "type": "Linear", "args": {"in_features": WIDTH, "out_features": WIDTH}}


def weights_of(model):
    return {name: weight.cpu() for name, weight in model.state_dict().items()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_autocast_gives_what_torch_and_its_scaler_give(ray_cluster, device, dtype):
    spec = {
        "autocast": dtype,
        "inputs": {"x": {"shape": [-1, WIDTH]}, "y": {"shape": [-1, WIDTH]}},
        "modules": [
            linear("first") | {"inputs": "x", "device": device},
            {"name": "bent", "type": "GELU"},
            linear("second"),
            {"name": "error", "type": "MSELoss", "inputs": ["second", "y"]},
        ],
        "outputs": ["second"],
        "loss": "error",
        "optimizer": {"type": "AdamW", "args": {"lr": 1e-3}},
    }
    torch.manual_seed(0)
    x, y = torch.randn(8, WIDTH), 30 * torch.randn(8, WIDTH)  # the first scales overflow
    plain = nn.Sequential()
    plain.first, plain.bent = nn.Linear(WIDTH, WIDTH), nn.GELU()
    plain.second = nn.Linear(WIDTH, WIDTH)
    optimizer = torch.optim.AdamW(plain.to(device).parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler(device, enabled=dtype == "float16")
    with hetero.Pipeline(spec, in_process=device == "cpu") as pipeline:
        plain.load_state_dict(start := pipeline.state_dict())
        for _ in range(10):
            optimizer.zero_grad()
            with torch.autocast(device, getattr(torch, dtype)):
                output = plain(x.to(device))
                loss = nn.functional.mse_loss(output, y.to(device))
            assert_close(pipeline.submit({"x": x}).result()["second"], output.cpu())
            result = pipeline.train_step({"x": x, "y": y})
            assert result["loss"] == pytest.approx(loss.item(), rel=1e-5)
            assert result.get("loss_scale", 1) == scaler.get_scale()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert_close(weights_of(pipeline), weights_of(plain))
        assert not torch.equal(start["first.weight"], plain.first.weight.cpu())
        assert scaler.get_scale() < 2**16


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_the_tables_update_is_torchs(ray_cluster, device):
    args = {"num_embeddings": ROWS, "embedding_dim": WIDTH, "sparse": True}
    table = {"type": "Embedding", "args": args, "device": device}
    kinds = dict(zip(TABLES, ["Adagrad", "Adagrad", "SparseAdam"], strict=True))
    spec = {
        "dtype": "float64",
        "inputs": {f"{name}_ids": {"dtype": "int64"} for name in TABLES},
        "modules": [
            *(
                {"name": name, "inputs": f"{name}_ids", "optimizer": kind, **table}
                for name, kind in kinds.items()
            ),
            {"name": "pair", "type": "Mul", "inputs": list(TABLES[:2])},
            {"name": "error", "type": "MSELoss", "inputs": ["pair", TABLES[2]]},
        ],
        "loss": "error",
        "optimizer": "Adagrad",
    }
    torch.manual_seed(0)
    plain = nn.ModuleDict({name: nn.Embedding(**args) for name in TABLES}).to(device, torch.float64)
    optimizers = [getattr(torch.optim, kinds[name])(plain[name].parameters()) for name in TABLES]
    with hetero.Pipeline(spec) as pipeline:
        plain.load_state_dict(pipeline.state_dict())
        for _ in range(3):
            batch = {name: torch.randint(ROWS, (2000,)) for name in spec["inputs"]}
            users, films, shops = (plain[name](batch[f"{name}_ids"].to(device)) for name in TABLES)
            plain.zero_grad()
            nn.functional.mse_loss(users * films, shops).backward()
            for optimizer in optimizers:
                optimizer.step()
            pipeline.train_step(batch)
        assert_close(weights_of(pipeline), weights_of(plain), rtol=1e-9, atol=1e-9)
