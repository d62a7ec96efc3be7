"""`Hash`, a table's shards, and what a spec may say of its optimizers."""

import pytest
import torch

import hetero
from hetero.data import to_jsonable
from hetero.errors import SpecError
from hetero.modules import Blueprint, build, resolve
from hetero.modules.builtin.hashing import Hash
from hetero.modules.builtin.shards import build_part
from hetero.modules.rows.independence import Finding, RowAnalysis
from hetero.scheduler import schedule
from hetero.scheduler.shards import with_shards_as_modules
from hetero.spec import load_spec
from tests.scheduler.clusters import cluster, node


def table_spec(kind="Embedding", rows=10, width=3, fields=(), pipeline=(), **args):
    args = {"num_embeddings": rows, "embedding_dim": width, **args}
    table = {"name": "table", "type": kind, "args": args, **dict(fields)}
    return load_spec({"inputs": {"ids": {"dtype": "int64"}}, "modules": [table], **dict(pipeline)})


def test_hashed_ids_never_change():
    """The first is xxHash's own test vector for an empty input."""
    ids = Hash(2**62)(["", "a", "é", "42"]).tolist()
    assert ids[0] == 0x2D06800538D394C2
    assert ids[1:] == [2793976376608575007, 4004836965583228083, 1303733993043075473]
    assert Hash(2**62)(torch.tensor([[42]], dtype=torch.uint8)).tolist() == [[ids[3]]]


def test_hash_keeps_rows_ragged():
    hashed = Hash(1000)
    one, two = hashed(["1", "-2"]).tolist()
    rows = [torch.tensor([1, -2]), torch.tensor([], dtype=torch.int64)]
    for given in ([["1", "-2"], []], torch.nested.nested_tensor(rows, layout=torch.jagged)):
        assert to_jsonable(hashed(given)) == [[one, two], []]
    with pytest.raises(TypeError, match="strings or integers"):
        hashed(torch.ones(2))


@pytest.mark.parametrize(("rows", "width"), [(4, 3), (101, 7), (450_001, 7)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_shards_start_with_the_whole_tables_rows(rows, width, dtype):
    (table,) = table_spec(rows=rows, width=width, padding_idx=-2).modules
    whole = build(table, resolve(table), seed=3, dtype=dtype).weight
    spec = table_spec(rows=rows, width=width, fields={"shards": 3}, padding_idx=-2)
    shards = with_shards_as_modules(spec).modules[1:-1]
    weights = [build_part(each, seed=3, dtype=dtype).weight for each in shards]
    assert torch.equal(torch.cat(weights), whole)
    assert max(each.untyped_storage().nbytes() for each in weights) <= whole.nbytes // 2


@pytest.mark.parametrize(
    "args",
    [
        {"mode": "sum", "sparse": True},
        {"mode": "mean", "sparse": True, "padding_idx": 4},
        {"mode": "max", "padding_idx": 4},
        {"mode": "sum", "max_norm": 0.5, "include_last_offset": True},
    ],
    ids=str,
)
def test_the_parts_compute_what_the_table_does(args):
    (table,) = table_spec("EmbeddingBag", **args).modules
    whole = build(table, resolve(table), seed=0, dtype="float32")
    parts = with_shards_as_modules(table_spec("EmbeddingBag", fields={"shards": 3}, **args)).modules
    route, *shards, join = (build_part(each, seed=0, dtype="float32") for each in parts)
    ids, given = torch.tensor([9, 4, 9, 4, 8, 9]), {"offsets": torch.tensor([0, 3, 3, 6])}
    if args["mode"] == "sum":
        given["per_sample_weights"] = torch.rand(6)
    routed = route(ids, **given)
    rows = {f"rows_{at}": shard(routed[str(at)]) for at, shard in enumerate(shards)}
    found, expected = (
        join(routed["places"], routed["padding"], **rows, **given),
        whole(ids, **given),
    )
    assert torch.equal(found, expected)
    torch.autograd.backward([found, expected], [torch.rand_like(found)] * 2)
    gradient = torch.cat([shard.weight.grad.to_dense() for shard in shards])
    torch.testing.assert_close(gradient, whole.weight.grad.to_dense())


def test_shards_spread_over_the_nodes():
    spec = table_spec(fields={"shards": 4}, pipeline={"workers": {"cpu": {"cpus": 2}}})
    workers = schedule(spec, cluster(node("a"), node("b"))).workers
    assert [each.name for each in workers] == ["cpu", "cpu/1", "cpu/2", "cpu/3"]
    assert {each.modules for each in workers} == {("table",)}
    assert sorted((e.replicas[0].node, e.replicas[0].cpus) for e in workers) == [
        *[("a", 2), ("a", 2), ("b", 2), ("b", 2)]
    ]


def test_the_click_model_is_checked_and_needs_no_trial():
    spec = load_spec("examples/clicks.yaml")
    blueprint, shapes = Blueprint(spec), {"counts": [1, 13], "site": [1], "tags": [1]}
    assert blueprint.outputs() == {"chance": ("float32", (-1, 1))}
    for is_training, wanted in [(False, spec.outputs), (True, spec.loss)]:
        analysis = RowAnalysis(spec, blueprint.modules, shapes | {"label": [1, 1]}, is_training)
        assert analysis.of(wanted) == Finding()


ONE_CYCLE = {"type": "OneCycleLR", "args": {"max_lr": 1, "total_steps": 9}}


def sgd(**fields):
    return {"optimizer": {"type": "SGD", **fields}}


@pytest.mark.parametrize(
    ("fields", "pipeline", "field", "words"),
    [
        ({"shards": 2, "device": "cuda"}, {}, "modules.table.shards", "device: cpu"),
        ({"shards": 2, "type": "Linear"}, {}, "modules.table.shards", "EmbeddingBag"),
        ({"shards": 11}, {}, "modules.table.shards", "10 rows"),
        ({"shards": 2}, sgd(args={"momentum": 0.9}), "modules.table.optimizer", "momentum"),
        ({"shards": 2}, sgd(schedule=ONE_CYCLE), "modules.table.optimizer", "momentum"),
        ({"optimizer": "Adagard"}, sgd(), "modules.table.optimizer.type", "'Adagrad'"),
        ({}, sgd(schedule="Cosine"), "optimizer.schedule.type", "CosineAnnealingLR"),
        ({}, sgd(schedule="StepLR"), "optimizer.schedule.args", "step_size"),
        ({}, sgd(schedule="ReduceLROnPlateau"), "optimizer.schedule.type", "follows a metric"),
        ({}, {"metrics": {"a": {"type": "X", "inputs": "y"}}}, "metrics.a.inputs", "'y'"),
        (
            {},
            {"metrics": {"a": {"type": "BinaryAUC", "inputs": "ids"}}},
            "metrics.a.type",
            "BinaryAUROC",
        ),
    ],
)
def test_a_wrong_spec(fields, pipeline, field, words):
    with pytest.raises(SpecError, match=words) as caught:
        hetero.plan(table_spec(fields=fields, pipeline=pipeline, sparse=True))
    assert caught.value.field == field
