"""With default settings a pipeline does what plain torch does, or refuses."""

import multiprocessing
import os
import signal
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import CheckpointError, InputError, ModuleError, SpecError, UnavailableError

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
LINEAR = {"type": "Linear", "args": {"in_features": 4, "out_features": 4}}


def spec_of(*middle, **fields):
    return {
        "inputs": {"x": {"shape": [-1, 4]}},
        "modules": [
            {"name": "a", **LINEAR},
            *middle,
            {"name": "b", **LINEAR},
            {"name": "cost", "type": "L1Cost"},
        ],
        "outputs": ["b"],
        "loss": "cost",
        "optimizer": {"type": "SGD", "args": {"lr": 0.01}},
        **fields,
    }


def plain_of(pipeline, **middle):
    model = nn.Sequential()
    for name, module in {"a": nn.Linear(4, 4), **middle, "b": nn.Linear(4, 4)}.items():
        model.add_module(name, module)
    model.load_state_dict(pipeline.state_dict())
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


@pytest.mark.slow
def test_autocast_is_obeyed_and_replayed(ray_cluster):
    with hetero.Pipeline(spec_of({"name": "f", "type": "GELU", "worker": "other"})) as pipeline:
        plain, optimizer = plain_of(pipeline, f=nn.GELU())
        for is_on in (False, True, True):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
                assert_close(pipeline(x=X)["b"], plain(X), rtol=0, atol=0)
                assert_close(pipeline.submit({"x": X}).result()["b"], plain(X), rtol=0, atol=0)
                pipeline.train_step({"x": X})
                loss = plain(X).float().abs().sum()
            loss.backward()
            optimizer.step()
        os.kill(pipeline.workers()[0]["pid"], signal.SIGKILL)
        assert_close(dict(pipeline.state_dict()), dict(plain.state_dict()), rtol=0, atol=0)


def test_a_module_with_a_type_of_its_own_keeps_it_under_autocast():
    spec = spec_of()
    for module in spec["modules"]:
        module["dtype"] = "float32"
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        expected = pipeline(x=X)["b"]
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(pipeline(x=X)["b"], expected)


def test_a_frozen_batch_norm_does_not_change_and_may_be_cut():
    norm = {"name": "n", "type": "BatchNorm1d", "args": {"num_features": 4}, "frozen": True}
    with hetero.Pipeline(spec_of(norm), in_process=True) as pipeline:
        plain, optimizer = plain_of(pipeline, n=nn.BatchNorm1d(4).requires_grad_(False).eval())
        assert "note" not in pipeline.train_step({"x": X}, micro_batches=4)
        pipeline.train()(x=X)
        plain(X).abs().sum().backward()
        optimizer.step()
        assert_close(dict(pipeline.state_dict()), dict(plain.state_dict()))


def test_replicas_of_a_table_with_max_norm_stay_as_one_table():
    args = {"num_embeddings": 8, "embedding_dim": 4, "max_norm": 0.5}
    spec = spec_of(
        inputs={"x": {"dtype": "int64", "shape": [-1]}}, workers={"cpu": {"replicas": 2}}
    )
    spec["modules"][0] = {"name": "a", "type": "Embedding", "args": args}
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        plain, optimizer = plain_of(pipeline, a=nn.Embedding(**args))
        for ids in torch.arange(8).view(2, 4).repeat(2, 1):
            pipeline.train_step({"x": ids}, micro_batches=2)
            optimizer.zero_grad()
            plain(ids).abs().sum().backward()
            optimizer.step()
            for _ in range(2):
                assert_close(pipeline.submit({"x": ids}).result()["b"], plain(ids))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.zeros(2))
        self.barred = nn.Parameter(torch.tensor([0.0, -torch.inf]))

    def forward(self, x):
        return x


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("b.bias", torch.nan, "nan"),
        ("b.bias", torch.inf, "inf"),
        ("b.bias", 1e300, "float32 cannot hold"),
        ("m.mask", 1e300, "float32 cannot hold"),
        ("m.mask", torch.nan, "nan"),
        ("m.barred", -torch.inf, "-inf"),
        ("m.mask", -torch.inf, None),
    ],
)
def test_weights_that_are_not_finite_are_refused_unless_meant(name, value, words):
    spec = spec_of({"name": "m", "type": f"{__name__}:Masked"})
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        before = dict(pipeline.state_dict())
        given = {key: each.double() + 1 for key, each in before.items()}
        given[name][0] = value
        if words is None:
            pipeline.load_state_dict(given)
        else:
            with pytest.raises(InputError, match=words):
                pipeline.load_state_dict(given)
        assert_close(dict(pipeline.state_dict()), before if words else given, check_dtype=False)


def test_an_update_that_would_ruin_float16_weights_is_taken_back():
    with hetero.Pipeline(spec_of(dtype="float16", optimizer="Adam"), in_process=True) as pipeline:
        before = dict(pipeline.state_dict())
        with pytest.raises(ModuleError, match="not finite in float16"):
            pipeline.train_step({"x": X * 0})
        assert_close(dict(pipeline.state_dict()), before)


def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with hetero.Pipeline(spec_of(), in_process=True) as pipeline:
        for method in (pipeline.save_checkpoint, pipeline.load_checkpoint, pipeline.save_weights):
            with pytest.raises(SpecError, match="is a URL"):
                method("ftp://lake/x")
    assert not list(tmp_path.iterdir())


class Both(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return {"logits": hidden.tanh(), "hidden": hidden}


@pytest.mark.parametrize(
    ("middle", "hidden", "logits"),
    [
        ({"type": "Tanh"}, "a", "m"),
        ({"type": "Tanh", "worker": "other"}, "a", "m"),
        ({**LINEAR, "type": f"{__name__}:Both"}, "m.hidden", "m.logits"),
    ],
)
def test_the_gradient_of_an_output_that_leads_to_another_is_refused(middle, hidden, logits):
    spec = spec_of({"name": "m", **middle}, outputs=[logits, hidden], loss={}, optimizer=None)
    del spec["modules"][2:]
    x = X.clone().requires_grad_()
    with hetero.Pipeline(spec, in_process=True) as pipeline:

        def loss_and_results():
            results = pipeline(x=x)
            return results[logits].sum() + results[hidden].sum(), results

        for with_input in ([], [x]):
            loss, results = loss_and_results()
            with pytest.raises(ModuleError, match="one of its results from another"):
                torch.autograd.grad(loss, [*with_input, results[hidden]])
        loss, results = loss_and_results()
        of_x, of_logits = torch.autograd.grad(loss, [x, results[logits]])
        loss_and_results()[0].backward()
    assert_close(of_x, x.grad)
    assert of_logits.eq(1).all()


def test_a_checkpoint_of_another_model_is_refused_and_one_of_the_same_is_not(tmp_path):
    relu, tanh = ({"name": "f", "type": kind} for kind in ("ReLU", "Tanh"))
    with hetero.Pipeline(spec_of(relu), in_process=True) as pipeline:
        pipeline.train_step({"x": X})
        pipeline.save_checkpoint(tmp_path)
    with (
        hetero.Pipeline(spec_of(tanh), in_process=True) as pipeline,
        pytest.raises(CheckpointError, match=r"another model's.*module 'f'"),
    ):
        pipeline.load_checkpoint(tmp_path)
    served = spec_of(relu | {"worker": "other"}, loss={}, optimizer=None, outputs=["s"])
    served["modules"][-1] = {"name": "s", "type": "Sigmoid"}
    with hetero.Pipeline(served, in_process=True) as pipeline:
        pipeline.load_checkpoint(tmp_path)
        assert pipeline.step == 1


CODE = """import os, time, torch
from pathlib import Path
class Read(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.born = time.time(), os.getpid()
        number = float(Path(__file__).with_name("number").read_text())
        KEEP
    def forward(self, x):
        return x * self.factor
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keep", "words"),
    [
        ("self.factor = torch.nn.Parameter(torch.tensor(number))", "the weights that"),
        ("self.factor = number", "buffers or attributes"),
        ("self.factor = 2", "the code of"),
    ],
)
def test_a_new_worker_that_is_built_otherwise_fails_aloud(
    ray_cluster, tmp_path, monkeypatch, keep, words
):
    name = f"built_{len(keep)}"
    code, number = tmp_path / f"{name}.py", tmp_path / "number"
    code.write_text(CODE.replace("KEEP", keep))
    number.write_text("2")
    monkeypatch.syspath_prepend(tmp_path)
    with hetero.Pipeline(spec_of({"name": "m", "type": f"{name}:Read"})) as pipeline:
        before = pipeline.submit({"x": X}).result()
        os.kill(pipeline.workers()[0]["pid"], signal.SIGKILL)
        assert_close(pipeline.submit({"x": X}).result(), before)
        number.write_text("3")
        code.write_text(code.read_text().replace("factor = 2", "factor = 3.0"))
        os.kill(pipeline.workers()[0]["pid"], signal.SIGKILL)
        with pytest.raises(UnavailableError, match=words):
            pipeline.submit({"x": X}).result()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_has_a_copy_of_a_large_output(ray_cluster):
    context = multiprocessing.get_context("fork")
    go_on = context.Event()

    def child(result):
        go_on.wait(60)
        is_intact = (result.numpy() == 1).all()
        result.numpy()[:] = 7
        sys.exit(not is_intact)

    spec = {"inputs": {"x": {}}, "modules": [{"name": "y", "type": "ReLU"}]}
    with hetero.Pipeline(spec) as pipeline:
        results = [pipeline(x=torch.ones(1 << 18))["y"] for _ in range(2)]
        children = [context.Process(target=child, args=[each]) for each in results]
        for each in children:
            each.start()
        del results[0]
        for _ in range(4):
            assert pipeline(x=torch.full([1 << 18], 2.0))["y"].eq(2).all()
        go_on.set()
        for each in children:
            each.join(60)
        assert [each.exitcode for each in children] == [0, 0]
        assert results[0].eq(1).all()


class WithLazyLayer(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LazyLinear(1))


def test_an_optimizer_for_a_lazy_layer_is_refused_by_name():
    modules = [{"name": "m", "type": f"{__name__}:WithLazyLayer"}]
    with pytest.raises(hetero.errors.SpecError, match=r"'m\.0\.weight' is lazy"):
        hetero.Pipeline(
            {"inputs": {"x": {}}, "modules": modules, "optimizer": "SGD"}, in_process=True
        )
