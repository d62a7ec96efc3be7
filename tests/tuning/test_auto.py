"""`device: auto`, and refusing what a GPU has no room for, on clusters that are only described."""

import contextlib
import json
import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import hetero
from hetero.actors import compat
from hetero.errors import PlacementError, SpecError, TooLargeError
from hetero.modules.analysis import sizes
from hetero.pipeline.planning import Planner
from hetero.scheduler import to_json
from hetero.scheduler.capacities import capacities
from hetero.service.service import Service
from hetero.service.settings import Settings
from hetero.service.spec_policy import enforce_policy
from hetero.spec import load_spec
from tests.scheduler.clusters import LAPTOP, cluster, node

MIB, GIB = 1 << 20, 1 << 30
HERE = "tests.tuning.modules"


def linear(name, width=512, **fields):
    args = {"in_features": width, "out_features": width, "bias": False}
    return {"name": name, "type": "Linear", "args": args, "device": "auto", **fields}


def table(name="table", rows=2048, **fields):
    args = {"num_embeddings": rows, "embedding_dim": 512}
    return {"name": name, "type": "Embedding", "args": args, "device": "auto", **fields}


def spec_of(*modules, **fields):
    takes_ids = modules[0]["type"] == "Embedding"
    inputs = {"x": {"dtype": "int64", "shape": [-1]} if takes_ids else {"shape": [-1, 512]}}
    return {"fallback": "cpu", "inputs": inputs, "modules": list(modules), **fields}


def trained(*modules, optimizer="Adam", **fields):
    cost = {"name": "cost", "type": "L1Cost"}
    return spec_of(*modules, cost, loss="cost", optimizer=optimizer, **fields)


def with_gpus(*free, name="gpus"):
    return replace(node(name, gpus=len(free)), gpu_memory=free)


def planned(spec, resources=LAPTOP, for_training=True):
    planner = Planner(spec, for_training=for_training)
    planner.choose_devices(resources)
    planner.checked_blueprint()
    return planner.schedule(resources)


def devices(spec, resources=LAPTOP):
    workers = planned(spec, resources).workers
    return {name: each.declared_device for each in workers for name in each.modules}


def test_with_no_gpu_and_no_limits_all_is_on_the_cpu():
    plan = planned(spec_of(linear("a"), linear("b"), fallback=None))
    assert [(each.name, each.modules) for each in plan.workers] == [("cpu", ("a", "b"))]
    assert all("no GPU" in choice.reason for choice in plan.choices)


def test_the_plan_shows_each_choice_with_its_reason():
    plan = planned(spec_of(table(), linear("dense"), max_memory={"cuda": "4.5MiB"}))
    assert [(e.module, e.device, e.bytes) for e in plan.choices] == [
        ("table", "cpu", 4 * MIB),
        ("dense", "cuda", MIB),
    ]
    assert plan.workers[1].device == "cpu" and "fallback from cuda" in str(plan)
    for choice, dumped in zip(plan.choices, to_json(plan)["choices"], strict=True):
        assert choice.reason in str(plan) and dumped["reason"] == choice.reason


@pytest.mark.parametrize(
    ("optimizer", "frozen", "device"),
    [("SGD", False, "cuda"), ("Adam", False, "cpu"), ("Adam", True, "cuda")],
)
def test_training_needs_room_for_gradients_and_state(optimizer, frozen, device):
    spec = trained(linear("a", frozen=frozen), optimizer=optimizer, max_memory={"cuda": 3 * MIB})
    assert devices(spec)["a"] == device


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *((name, {}) for name in ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD")),
        *((name, {}) for name in ("Adafactor", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")),
        ("SGD", {"momentum": 0.9}),
        ("Adam", {"amsgrad": True}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
    ],
)
def test_optimizer_state_is_counted_as_torch_keeps_it(name, args):
    weight = nn.Parameter(torch.ones(3, 4))
    weight.grad = torch.ones(3, 4)
    (optimizer := getattr(torch.optim, name)([weight], **args)).step()
    state = optimizer.state[weight].values()
    assert sizes.count_states(name, args) == sum(each.shape == (3, 4) for each in state)


def test_even_a_narrow_layer_goes_to_the_gpu_but_no_lone_activation():
    narrow = linear("score", args={"in_features": 512, "out_features": 1})
    modules = table(), {"name": "bent", "type": "ReLU", "device": "auto"}, linear("a", device="cpu")
    found = devices(spec_of(*modules, narrow, max_memory={"cuda": "1MiB"}))
    assert [name for name in found if found[name] == "cuda"] == ["score"]


def test_a_declared_device_stays_and_takes_its_room():
    modules = linear("a", device="cuda"), linear("b"), linear("c", device="cpu")
    assert devices(spec_of(*modules, max_memory={0: "1.5MiB"})) == {
        "a": "cuda",
        "b": "cpu",
        "c": "cpu",
    }
    assert devices(spec_of(*modules, max_memory={0: "3MiB"}))["b"] == "cuda"
    assert devices(spec_of(*modules, max_memory={0: 1}))["a"] == "cuda"


def test_a_module_with_no_device_follows_the_choice():
    modules = linear("a"), linear("b", device=None)
    assert set(devices(spec_of(*modules, max_memory={"cuda": "2MiB"})).values()) == {"cuda"}
    assert set(devices(spec_of(*modules, max_memory={"cuda": "1MiB"})).values()) == {"cpu"}


def test_text_and_shards_stay_on_the_cpu():
    spec = spec_of(
        {"name": "own", "type": f"{HERE}:Lengths", "inputs": "x", "device": "auto"},
        {"name": "ids", "type": "Hash", "args": {"buckets": 9}, "inputs": "x", "device": "auto"},
        table(shards=2),
        linear("dense"),
        inputs={"x": {"dtype": "string"}},
        max_memory={"cuda": "1GiB"},
    )
    assert [(each.device, each.reason[:13]) for each in planned(spec).choices] == [
        ("cpu", "it takes text"),
        ("cpu", "it takes text"),
        ("cpu", "its shards li"),
        ("cuda", "a GPU is fast"),
    ]


@pytest.mark.parametrize("first", [{"device": "auto"}, {"device": "cpu", "worker": "own"}])
def test_a_shared_weight_keeps_its_modules_on_one_worker(first):
    layer = {"type": f"{HERE}:tied", "args": {"key": 1}}
    modules = (
        {"name": "a", **layer, **first},
        linear("b", 64),
        {"name": "c", **layer, "device": "auto"},
    )
    limits = {"cuda": "16KiB", "cuda:1": "16KiB"}
    plan = planned(spec_of(*modules, inputs={"x": {"shape": [-1, 64]}}, max_memory=limits))
    assert {each.modules for each in plan.workers} == {("a", "c"), ("b",)}


def test_two_gpus_share_a_chain_with_one_crossing():
    spec = spec_of(*(linear(f"m{n}") for n in range(6)))
    plan = planned(spec, cluster(with_gpus(8 * GIB, 8 * GIB)))
    assert [(each.device, len(each.modules)) for each in plan.workers] == [
        ("cuda", 3),
        ("cuda:1", 3),
    ]
    assert len(plan.stages) == 2


def test_the_settings_of_workers_apply_where_modules_land():
    workers = {"own": {"gpus": 0.5, "replicas": 2}, "cuda": {"cpus": 1}, "cuda:3": {"cpus": 1}}
    spec = spec_of(table(worker="own"), linear("a"), workers=workers, max_memory={"cuda": "3MiB"})
    own, on_gpu = planned(spec, cluster(with_gpus(GIB))).workers
    assert (own.name, own.device, len(own.replicas), own.replicas[0].gpus) == ("own", "cpu", 2, 0)
    assert (on_gpu.name, on_gpu.replicas[0].cpus) == ("cuda", 1)


def test_a_pretrained_model_is_sized_from_its_configuration(tmp_path):
    from transformers import BertConfig, BertModel

    sizing = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = BertConfig(vocab_size=99, hidden_size=8, **sizing)
    config.save_pretrained(tmp_path)
    model = {"name": "a", "type": "hf.Model", "args": {"name": str(tmp_path)}, "device": "auto"}
    (choice,) = planned(spec_of(model, max_memory={"cuda": "1MiB"})).choices
    assert (choice.device, choice.bytes) == (
        "cuda",
        sizes.bytes_of(sizes.weights_of(BertModel(config))),
    )


def test_what_fits_nowhere_is_named():
    for module, on_gpu in ((table(), "1MiB"), (table(shards=2), "1GiB")):
        with pytest.raises(PlacementError, match=r"'table' fits nowhere: it needs 4\.0 MiB"):
            planned(spec_of(module, max_memory={"cuda": on_gpu, "cpu": "2MiB"}))
    with pytest.raises(PlacementError, match=r"'table' fits nowhere: it needs 2\.0 PiB"):
        hetero.plan(spec_of(table(rows=1 << 40)), in_process=True)


def test_limits_default_to_the_free_memory_and_never_exceed_it():
    busy = replace(with_gpus(30 * GIB, name="busy"), free_gpus=0)
    resources = cluster(with_gpus(10 * GIB, 20 * GIB), busy)
    default = capacities(None, resources)
    assert (default["cuda"], default["cuda:1"], len(default)) == (17.5 * GIB, 8.5 * GIB, 3)
    assert capacities({"cuda": 99 * GIB}, resources)["cuda"] == 20 * GIB
    assert capacities({"cuda": 6 * GIB}, resources, replicas=4)["cuda"] == 3 * GIB


@pytest.mark.parametrize(
    ("spec", "needed"),
    [
        (spec_of(table(device="cuda")), r"4\.0 MiB.*'table'"),
        (trained(linear("a", device="cuda")), r"5\.0 MiB.*optimizer state"),
        (spec_of(linear("a", device="cuda"), workers={"cuda": {"replicas": 4}}), "for 4 actors"),
    ],
)
def test_what_a_gpu_has_no_room_for_is_refused(spec, needed):
    with pytest.raises(PlacementError, match=rf"worker 'cuda' needs.*{needed}.*3\.0 MiB free"):
        planned(spec, cluster(with_gpus(3 * MIB)))
    plan = planned(spec, cluster(with_gpus(3 * MIB), with_gpus(5 * MIB, name="roomy")))
    assert "roomy" in {bundle.node for bundle in plan.bundles}


def test_a_spec_that_trains_is_still_served_by_a_gpu_that_only_holds_its_weights():
    spec, small = trained(linear("a", device="cuda")), with_gpus(3 * MIB)
    (note,) = planned(spec, cluster(small), for_training=False).notes
    assert re.search(r"inference only.*needs 5\.0 MiB.*3\.0 MiB free", note)
    plan = planned(spec, cluster(small, with_gpus(6 * MIB, name="roomy")), for_training=False)
    assert (plan.notes, plan.bundles[0].node) == ((), "roomy")
    with pytest.raises(PlacementError, match=r"needs 1\.0 MiB.*1\.0 KiB free"):
        planned(spec, cluster(with_gpus(1024)), for_training=False)


def test_each_gpu_is_counted_once():
    spec = spec_of(linear("a", device="cuda"), linear("b", device="cuda:1"))
    with pytest.raises(PlacementError, match=r"other workers need 1\.0 MiB.*9\.0 MiB, 1\.0 KiB"):
        planned(spec, cluster(with_gpus(9 * MIB, 1024)))


def test_a_start_reads_the_gpus_memory_and_refuses_before_ray(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("hetero.actors.cluster.connect", None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(compat, "free_gpu_bytes", lambda: [3 * MIB])
    with pytest.raises(PlacementError, match=r"needs 4\.0 MiB.*3\.0 MiB free"):
        hetero.Pipeline(spec_of(table(device="cuda")))
    assert "inference only" in hetero.plan(trained(linear("a", device="cuda"))).notes[0]
    with pytest.raises(PlacementError, match=r"needs 5\.0 MiB.*3\.0 MiB free"):
        hetero.Pipeline(trained(linear("a", device="cuda")), for_training=True)
    with pytest.raises(PlacementError, match=r"needs 4\.0 MiB.*'0'.*3\.0 MiB free"):
        hetero.distribute(nn.Sequential(nn.Embedding(2048, 512)), {"0": "cuda"})


@pytest.mark.parametrize(
    ("limits", "fault"),
    [
        ("20GiB", "expected sizes by device"),
        ({"cuda": "much"}, "'much' is not a size"),
        ({"cuda": -1}, "-1 is not a size"),
        ({"cuda": True}, "True is not a size"),
        ({"tpu": 1}, "'tpu' is not a device"),
        ({"cuda": 1, "cuda:0": 2}, "cuda is named twice"),
    ],
)
def test_bad_limits_are_refused(limits, fault):
    with pytest.raises(SpecError, match=f"max_memory: {fault}"):
        load_spec(spec_of(linear("a"), max_memory=limits))
    with pytest.raises(SpecError, match=f"max_memory: {fault}"):
        hetero.distribute(nn.Linear(1, 1), "auto", max_memory=limits)


def test_a_spec_survives_being_stored():
    modules = table(), linear("a", device=None), linear("b", worker="own")
    spec = load_spec(spec_of(*modules, max_memory={"cuda": "2GB", 1: 1e9, "cpu": "1.5 KiB"}))
    assert spec.max_memory == {"cuda": 2 * 10**9, "cuda:1": 10**9, "cpu": 1536}
    assert load_spec(json.loads(spec.model_dump_json())).model_dump() == spec.model_dump()


def test_a_server_counts_the_actors_that_auto_could_start():
    modules = [linear(f"m{n}", 4) for n in range(20)]
    settings = Settings(max_workers=4)
    assert enforce_policy(load_spec(spec_of(*modules)), settings).has_auto
    for fields in (
        {"workers": {"cpu": {"replicas": 5}}},
        {"max_memory": dict.fromkeys(range(5), 99)},
    ):
        with pytest.raises(TooLargeError, match="actors"):
            enforce_policy(load_spec(spec_of(*modules, **fields)), settings)


def test_a_server_keeps_trained_weights_though_auto_chooses_anew(tmp_path):
    def start(limit):
        service = Service(Settings(state_dir=tmp_path, in_process=True))
        service.start([] if limit is None else [load_spec(spec | {"max_memory": {"cuda": limit}})])
        return contextlib.closing(service)

    spec = trained(linear("a"), optimizer="SGD")
    with start("9MiB") as service:
        pipeline = service.get("pipeline").pipeline
        pipeline.train_step({"x": torch.ones(2, 512)})
        weights = pipeline.state_dict()
    for limit, device in ((None, "cuda"), ("1MiB", "cpu")):
        with start(limit) as service:
            pipeline = service.get("pipeline").pipeline
            assert (pipeline.step, pipeline.plan.choices[0].device) == (1, device)
            torch.testing.assert_close(pipeline.state_dict(), weights)


def test_an_auto_pipeline_trains_as_plain_torch_does():
    spec = trained(table(), linear("a"), optimizer={"type": "SGD", "args": {"lr": 0.01}})
    ids = torch.arange(5)
    with hetero.Pipeline(spec | {"max_memory": {"cuda": "3MiB"}}, in_process=True) as pipeline:
        assert [each.modules for each in pipeline.plan.workers] == [("table",), ("a", "cost")]
        assert len(pipeline.plan.choices) == 3
        weights = {name: each.requires_grad_() for name, each in pipeline.state_dict().items()}
        (weights["table.weight"][ids] @ weights["a.weight"].T).abs().sum().backward()
        pipeline.train_step({"x": ids})
        for name, found in pipeline.state_dict().items():
            torch.testing.assert_close(found, weights[name] - 0.01 * weights[name].grad)
