"""The spec's `autocast`, its loss scaling, and updates that rounding would swallow."""

import math
import os
import signal

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import ModuleError, SpecError
from hetero.pipeline.identity import CODE, MODEL, differences, identity_of_spec
from hetero.pipeline.state import loss_scale
from hetero.spec import load_spec
from hetero.worker.torch_settings import check_autocast

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
BATCH = {"x": X, "y": 3 * X.flip(1)}
LINEAR = {"type": "Linear", "args": {"in_features": 4, "out_features": 4}}
EXACTLY = {"rtol": 0, "atol": 0}


def spec_of(a=(), b=(), middle=(("type", "Tanh"),), **fields):
    return {
        "inputs": {"x": {"shape": [-1, 4]}, "y": {"shape": [-1, 4]}},
        "modules": [
            {"name": "a", **LINEAR, "inputs": "x", **dict(a)},
            {"name": "middle", **dict(middle)},
            {"name": "b", **LINEAR, "worker": "other", **dict(b)},
            {"name": "error", "type": "MSELoss", "inputs": ["b", "y"]},
        ],
        "outputs": ["b"],
        "loss": "error",
        "optimizer": {"type": "Adam", "args": {"lr": 0.01}},
        **fields,
    }


class Plain(nn.Sequential):
    """torch's own recipe for mixed precision."""

    def __init__(self, pipeline, dtype, middle=None, **scaling):
        super().__init__()
        self.a, self.middle, self.b = nn.Linear(4, 4), middle or nn.Tanh(), nn.Linear(4, 4)
        self.load_state_dict(pipeline.state_dict())
        self.dtype = getattr(torch, dtype)
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        self.scaler = torch.amp.GradScaler("cpu", enabled=dtype == "float16", **scaling)

    def step(self):
        self.optimizer.zero_grad()
        with torch.autocast("cpu", self.dtype):
            loss = nn.functional.mse_loss(self(X), BATCH["y"])
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.item()


def weights_of(model):
    return {name: weight.clone() for name, weight in model.state_dict().items()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_results_and_steps_are_torchs(dtype, monkeypatch):
    monkeypatch.setattr(loss_scale, "_GROWTH_INTERVAL", 3)
    with hetero.Pipeline(spec_of(autocast=dtype), in_process=True) as pipeline:
        plain, skipped = Plain(pipeline, dtype, growth_interval=3), []
        with torch.autocast("cpu", plain.dtype):
            assert_close(pipeline(x=X)["b"], plain(X), **EXACTLY)
        assert pipeline(x=X)["b"].dtype is plain.dtype
        for _ in range(14):
            scale, result = plain.scaler.get_scale(), pipeline.train_step(BATCH)
            assert (result["loss"], result.get("loss_scale", 1)) == (plain.step(), scale)
            skipped.append(result.get("skipped", False))
            if not skipped[-1]:
                norm = nn.utils.get_total_norm([weight.grad for weight in plain.parameters()])
                assert result["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
        assert_close(weights_of(pipeline), weights_of(plain), **EXACTLY)
        assert any(skipped[5:]) == (dtype == "float16") and not all(skipped)


@pytest.mark.parametrize(
    "spec",
    [
        spec_of(a={"autocast": "bfloat16"}, middle={"type": "Identity"}),
        spec_of(b={"dtype": "float32"}, middle={"type": "Identity"}, autocast="bfloat16"),
    ],
)
def test_a_module_chooses_for_itself(spec):
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        plain = Plain(pipeline, "bfloat16")
        with torch.autocast("cpu", torch.bfloat16):
            hidden = plain.a(X)
        expected, found = plain.b(hidden.float()), pipeline(x=X)["b"]
        assert_close(found, expected, **EXACTLY)
        for result in (expected, found):
            result.square().sum().backward()
        gradients = {name: weight.grad for name, weight in plain.named_parameters()}
        assert_close(pipeline.gradients(), gradients, **EXACTLY)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def test_the_parts_of_a_device_map_follow():
    middle = {"type": f"{__name__}:Block", "device_map": {"2": "cpu"}}
    with hetero.Pipeline(spec_of(middle=middle, autocast="float16"), in_process=True) as pipeline:
        plain = Plain(pipeline, "float16", Block())
        for _ in range(5):
            assert pipeline.train_step(BATCH)["loss"] == plain.step()
        assert_close(weights_of(pipeline), weights_of(plain), **EXACTLY)


def test_micro_batches_replicas_clipping_and_a_penalty_see_true_gradients():
    optimizer = {"type": "SGD", "args": {"lr": 0.1}, "clip_norm": 0.5}
    penalty = {"type": "L1Penalty", "args": {"weight": 2.0, "size_average": True}}
    fields = {"middle": penalty, "optimizer": optimizer, "workers": {"other": {"replicas": 2}}}
    with (
        hetero.Pipeline(spec_of(**fields), in_process=True) as exact,
        hetero.Pipeline(spec_of(**fields, autocast="float16"), in_process=True) as mixed,
    ):
        while (result := mixed.train_step(BATCH, 2))["skipped"]:
            assert result["grad_norm"] == math.inf
        assert result["grad_norm"] == pytest.approx(exact.train_step(BATCH)["grad_norm"], rel=2e-3)
        assert_close(weights_of(mixed), weights_of(exact), rtol=0, atol=1e-4)


def test_a_loss_in_float16_is_scaled_and_one_that_is_not_finite_is_refused():
    spec = spec_of(autocast="float16")
    spec["modules"][-1] = {"name": "error", "function": "torch:mean"}
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        assert [pipeline.train_step({"x": X})["skipped"] for _ in range(2)] == [True, False]
        with pytest.raises(ModuleError, match="loss is not finite"):
            pipeline.train_step({"x": X * math.nan})
        assert pipeline.train_step({"x": X})["loss_scale"] == 2**15


@pytest.mark.slow
def test_the_scale_survives_a_lost_worker_and_a_checkpoint(ray_cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(loss_scale, "_GROWTH_INTERVAL", 3)
    with hetero.Pipeline(spec_of(autocast="float16")) as pipeline:
        plain = Plain(pipeline, "float16", growth_interval=3)
        for step in range(14):
            if step == 3:
                os.kill(pipeline.workers()[1]["pid"], signal.SIGKILL)
            if step == 6:
                pipeline.save_checkpoint(tmp_path)
                pipeline.train_step({"x": X, "y": 1000 * X})
                pipeline.load_checkpoint(tmp_path)
            if step == 9:
                pipeline.driver.supervisor.exclusively(pipeline.driver.supervisor.undo)
            assert pipeline.train_step(BATCH)["loss_scale"] == plain.scaler.get_scale()
            plain.step()
        assert_close(weights_of(pipeline), weights_of(plain), **EXACTLY)


def test_the_scale_lies_in_a_snapshot_of_changed_rows():
    table = {"num_embeddings": 9, "embedding_dim": 4, "sparse": True}
    spec = spec_of(a={"type": "Embedding", "args": table, "shards": 2}, autocast="float16")
    spec["inputs"]["x"], spec["optimizer"] = {"dtype": "int64"}, "Adagrad"
    batch, results = {"x": torch.arange(16) % 7, "y": 100 * X}, []
    for is_undone in (False, True):
        with hetero.Pipeline(spec, in_process=True) as pipeline:
            for step in range(9):
                result = pipeline.train_step(batch)
                if is_undone and step == 1:
                    pipeline.state_manager.settle()
                if is_undone and step == 2:
                    pipeline.driver.supervisor.exclusively(pipeline.driver.supervisor.undo)
            results.append([result, weights_of(pipeline)])
    assert result["loss_scale"] < 2**14 and not result["skipped"]
    assert_close(*results, **EXACTLY)


def test_it_changes_results_but_not_the_model(tmp_path):
    specs = spec_of(), spec_of(autocast="float16"), spec_of(a={"quantize": "int8"})
    plain, *others = (identity_of_spec(load_spec(spec)) for spec in specs)
    assert identity_of_spec(load_spec(spec_of(a={"compile": True}))) == plain
    for other in others:
        assert plain.items() < other.items() and not differences(plain, other, MODEL, ["a"])
        assert differences(plain, other, CODE, ["a"]) and differences(other, plain, CODE, ["a"])
    for step, spec in enumerate([specs[0], specs[1], specs[0]], 1):
        with hetero.Pipeline(spec, in_process=True) as pipeline:
            pipeline.load_checkpoint(tmp_path)
            assert pipeline.train_step(BATCH)["step"] == step
            pipeline.save_checkpoint(tmp_path)


def sgd(lr, schedule=None, during_backward=False, **args):
    options = {"schedule": schedule, "update_during_backward": during_backward}
    return {"type": "SGD", "args": {"lr": lr, **args}, **options}


@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [
        ("bfloat16", {"type": "AdamW", "args": {"lr": 1e-6}}),
        ("bfloat16", sgd(1e-6, during_backward=True)),
        ("float16", sgd(1e-7, {"warmup_steps": 10})),
    ],
)
def test_updates_that_would_all_be_rounded_away_are_refused(dtype, optimizer):
    with hetero.Pipeline(spec_of(dtype=dtype, optimizer=optimizer), in_process=True) as pipeline:
        before = weights_of(pipeline)
        for _ in range(2):
            with pytest.raises(ModuleError, match=f"rounded away.*'a'.*autocast: {dtype}"):
                pipeline.train_step(BATCH)
        assert pipeline.step == 0
        assert_close(weights_of(pipeline), before, **EXACTLY)


@pytest.mark.parametrize(
    "fields",
    [
        {"optimizer": sgd(0.1)},
        {"optimizer": sgd(0.0)},
        {"optimizer": sgd(0.1, {"warmup_steps": 10**6})},
        {"optimizer": sgd(0.1, {"type": "LinearLR", "args": {"start_factor": 1e-6}})},
        {"optimizer": sgd(0.1, {"type": "ExponentialLR", "args": {"gamma": 1e-6}})},
        {"optimizer": sgd(1e-6), "b": {"dtype": "float32"}},
    ],
    ids=str,
)
def test_training_that_moves_its_weights_or_is_not_meant_to_goes_on(fields):
    with hetero.Pipeline(spec_of(dtype="bfloat16", **fields), in_process=True) as pipeline:
        assert [pipeline.train_step(BATCH)["step"] for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(("momentum", "is_refused"), [(0, True), (0.9, False)])
def test_a_sparse_table_is_judged_by_its_rows_and_with_its_momentum(momentum, is_refused):
    table = {"num_embeddings": 9, "embedding_dim": 2, "sparse": True}
    spec = {
        "dtype": "bfloat16",
        "inputs": {"ids": {"dtype": "int64"}},
        "modules": [
            {"name": "t", "type": "Embedding", "args": table},
            {"name": "cost", "type": "L1Cost"},
        ],
        "loss": "cost",
        "optimizer": sgd(1e-3, momentum=momentum),
    }
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        pipeline.load_state_dict({"t.weight": torch.full((9, 2), 1.5)})
        if is_refused:
            with pytest.raises(ModuleError, match="rounded away"):
                pipeline.train_step({"ids": torch.tensor([7, 3])})
        else:
            for _ in range(9):
                pipeline.train_step({"ids": torch.tensor([7, 3])})
        assert bool((pipeline.state_dict()["t.weight"] == 1.5).all()) == is_refused


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"autocast": "bfloat16", "dtype": "float64"}, "module 'a' is in float64"),
        ({"autocast": "float16", "optimizer": sgd(0.1, during_backward=True)}, "overflows"),
    ],
)
def test_what_cannot_work_is_refused_at_planning(fields, words):
    with pytest.raises(SpecError, match=words):
        load_spec(spec_of(**fields))


def test_a_type_that_the_device_lacks_names_the_module_and_the_cure(monkeypatch):
    spec = spec_of(middle={"function": "torch:complex", "inputs": ["a", "a"]}, autocast="bfloat16")
    with (
        hetero.Pipeline(spec, in_process=True) as pipeline,
        pytest.raises(ModuleError, match=r"module 'middle'.*`dtype: float32`"),
    ):
        pipeline(x=X)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    check_autocast("a", "bfloat16", torch.device("cpu"))
    with pytest.raises(SpecError, match=r"module 'a'.*use autocast: float16"):
        check_autocast("a", "bfloat16", torch.device("cuda"))
