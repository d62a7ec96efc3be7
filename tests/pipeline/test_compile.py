"""A compiled module gives what the same spec gives without `compile`."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import ModuleError, SpecError
from hetero.pipeline.running.warm_up import warm_up
from hetero.worker.compiling import compat, modules
from tests.pipeline import compiled
from tests.pipeline.compiled import graphs

__all__ = ["graphs"]

HERE = compiled.__name__
IDS = {"ids": {"dtype": "int64", "shape": [-1, -1]}}
ROWS = {"x": {"shape": [-1, 4]}}
SQUARE = {"type": "Linear", "args": {"in_features": 4, "out_features": 4}}
TAGGER = {"type": f"{HERE}:Tagger"}


def start(module, inputs=ROWS, compile=True, trains=False, **fields):
    own = {"name": "y", "inputs": list(inputs), "compile": compile, **module}
    spec = {"fallback": "cpu", "inputs": inputs, "modules": [own], "outputs": ["y"], **fields}
    if trains:
        spec["inputs"] = inputs | {"label": {"dtype": "int64", "shape": [-1]}}
        loss = {"name": "loss", "type": "CrossEntropyLoss", "inputs": ["y", "label"]}
        spec["modules"].append(loss | {"compile": compile})
        spec |= {"loss": {"loss": 1}, "optimizer": {"type": "SGD", "args": {"lr": 0.1}}}
    return hetero.Pipeline(spec, in_process=True)


@contextlib.contextmanager
def both(*args, **kwargs):
    with start(*args, **kwargs) as fast, start(*args, compile=False, **kwargs) as plain:
        yield fast, plain


def infer(pipeline, **inputs):
    return pipeline.submit(inputs).result()["y"]


@pytest.mark.parametrize("placing", [{}, {"device_map": {"blocks.1": "cuda"}}])
def test_outputs_gradients_steps_and_names(graphs, placing):
    batch = {"ids": torch.randint(10, (6, 5)), "label": torch.randint(4, (6,))}
    with both(TAGGER | placing, IDS, trains=True) as (fast, plain):
        for pipeline in (fast, plain):
            pipeline(ids=batch["ids"])["y"].square().sum().backward()
        assert len(graphs) == (3 if placing else 1)
        assert_close(fast.gradients(), plain.gradients())
        for pipeline in (fast, plain):
            pipeline.zero_grad()
            assert "note" not in pipeline.train_step(batch, micro_batches=2)
        assert_close(fast.state_dict(), plain.state_dict())
        assert_close(infer(fast, ids=batch["ids"]), infer(plain, ids=batch["ids"]))
        with pytest.raises(ModuleError, match="class 4 is out of range"):
            fast.train_step(batch | {"label": torch.full((6,), 4)})


def test_after_a_warm_up_no_size_compiles_again(graphs):
    with both(TAGGER, IDS, workers={"cpu": {"replicas": 2}}) as (fast, plain):
        warm_up(fast.driver, fast.requests)
        assert len(graphs) == 4  # one row and many, on each replica
        for shape in [(2, 2), (7, 3), (1, 9), (0, 5), (64, 64), (1, 2), (4, 300)]:
            ids = torch.randint(10, shape)
            assert_close(infer(fast, ids=ids), infer(plain, ids=ids))
        assert len(graphs) == 4


def test_a_warm_up_leaves_no_trace_and_the_limit_is_an_error(graphs, monkeypatch):
    monkeypatch.setattr(modules, "MOST_COMPILATIONS", 5)
    x = torch.ones(2, 4)
    with start({"type": f"{HERE}:Counting"}) as pipeline:
        warm_up(pipeline.driver, pipeline.requests)
        for factor in (2, 3, 4):  # as the warm-up compiled them
            assert_close(infer(pipeline, x=x), x * factor)
        with pytest.raises(ModuleError, match=r"module 'y'.*compiled 5 times.*remove its"):
            infer(pipeline, x=x)


def test_a_counter_does_not_compile_for_each_value(graphs):
    with start({"type": f"{HERE}:Scaling"}) as pipeline:
        for calls in range(1, 8):
            assert_close(infer(pipeline, x=torch.ones(2, 4)), torch.full((2, 4), float(calls)))
    assert len(graphs) <= 3


def test_a_function_may_break_its_graph(graphs):
    with start({"function": f"{HERE}:halves"}) as pipeline:
        for x in (torch.ones(3, 4), -torch.ones(2, 4)):
            assert_close(infer(pipeline, x=x), compiled.halves(x))
    assert len(graphs) == 3


def test_a_bad_input_is_told_as_such_and_the_next_runs_compiled(graphs):
    with start({"type": f"{HERE}:Picky"}) as pipeline:
        with pytest.raises(ModuleError, match="two rows will not do"):
            infer(pipeline, x=torch.zeros(2, 4))
        assert_close(infer(pipeline, x=torch.zeros(3, 4)), torch.ones(3, 4))
    with start(SQUARE, {"x": {}}) as pipeline, pytest.raises(ModuleError, match="mat1 and mat2"):
        infer(pipeline, x=torch.zeros(2, 5))


def test_what_cannot_be_compiled_is_refused(graphs, monkeypatch):
    with (
        start({"function": f"{HERE}:lengths"}, {"texts": {"dtype": "string"}}) as pipeline,
        pytest.raises(ModuleError, match=r"module 'y'.*no arithmetic.*remove its `compile`"),
    ):
        warm_up(pipeline.driver, pipeline.requests)
    monkeypatch.setattr(compat, "compile_graph", lambda *_: 1 / 0)
    with start(SQUARE) as pipeline, pytest.raises(ModuleError, match=r"'y'.*cannot be compiled"):
        infer(pipeline, x=torch.ones(2, 4))


def test_a_missing_compiler_is_refused_at_the_start():
    with (
        compat.inductor_config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(SpecError, match=r"module 'y' needs a C\+\+ compiler.*install g\+\+"),
    ):
        start(SQUARE)


def test_with_inductor_new_weights_take_effect_and_bad_ids_are_refused(monkeypatch):
    monkeypatch.setattr(modules, "_MOST_FREEZINGS", 2)
    bag = {"type": "Embedding", "args": {"num_embeddings": 10, "embedding_dim": 4}}
    head = {"name": "y", "compile": True, "inputs": ["rows"], **SQUARE}
    table = {"name": "rows", "inputs": ["ids"], "compile": True, **bag}
    plain = nn.ModuleDict({"rows": nn.Embedding(10, 4), "y": nn.Linear(4, 4)})
    shift = {"name": "ids", "function": "torch:neg", "inputs": ["x"]}
    spec = {"inputs": {"x": IDS["ids"]}, "modules": [shift, table, head]}
    ids = torch.randint(10, (3, 5))
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        for _ in range(3):  # the last are no longer folded in
            pipeline.load_state_dict(plain.state_dict())
            assert_close(infer(pipeline, x=-ids), plain["y"](plain["rows"](ids)))
            for weight in plain.parameters():
                nn.init.normal_(weight)
        for bad in (-1, 10):
            with pytest.raises(ModuleError, match=f"id {bad} is out of range in row 0"):
                infer(pipeline, x=torch.full((3, 5), -bad))


def test_with_inductor_a_tables_gradient_has_torchs_own_bits():
    table = {"num_embeddings": 10, "embedding_dim": 64, "padding_idx": -1}
    ids, gradient = torch.randint(10, (200, 50)), torch.randn(200, 50, 64)
    with both({"type": "Embedding", "args": table}, IDS) as (fast, plain):
        for pipeline in (fast, plain):
            pipeline(ids=ids)["y"].backward(gradient)
        assert_close(fast.gradients(), plain.gradients(), atol=0, rtol=0)


def test_with_inductor_indexing_has_torchs_own_bits_and_errors(monkeypatch, tmp_path):
    monkeypatch.setenv("CI", "true")  # which makes inductor stricter, unless its cache answers
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    edges, gradient = torch.randint(50, (20_000, 2)), torch.randn(50, 64)
    with both({"type": f"{HERE}:Graph"}, {"edges": IDS["ids"]}) as (fast, plain):
        results = [pipeline(edges=edges)["y"] for pipeline in (fast, plain)]
        for result in results:
            result.backward(gradient)
        assert_close(
            (results[0], fast.gradients()), (results[1], plain.gradients()), atol=0, rtol=0
        )
        assert any(tmp_path.glob("fxgraph/*"))  # so a restart need not compile it again
        for column, bad in [(0, 50), (0, -1), (1, 50), (1, -1)]:
            wrong = edges.clone()
            wrong[-1, column] = bad
            with pytest.raises(ModuleError, match=r"out of (range|bounds)"):
                fast(edges=wrong)


class WritingToData(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(weight.grad)


@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.AdamW, {"fused": True}), (WritingToData, {})]
)
def test_folded_weights_follow_an_optimizer_that_leaves_versions_alone(monkeypatch, kind, options):
    def folding(graph, inputs, options, uncompiled):
        if torch.is_grad_enabled():
            return graph.forward
        held = {at: x.clone() for at, x in enumerate(inputs) if isinstance(x, nn.Parameter)}
        return lambda *values: graph.forward(*(held.get(at, x) for at, x in enumerate(values)))

    monkeypatch.setattr(compat, "compile_graph", folding)
    x, plain = torch.randn(3, 4), nn.ModuleDict({"y": nn.Linear(4, 4)})
    with start(SQUARE) as pipeline:
        optimizer = hetero.Optimizer(pipeline, kind, lr=0.1, **options)
        for _ in range(2):
            plain.load_state_dict(pipeline.state_dict())
            assert_close(infer(pipeline, x=x), plain["y"](x))
            pipeline(x=x)["y"].sum().backward()
            optimizer.step()
