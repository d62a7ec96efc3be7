"""Patterns, the host and `auto` in a device map: what goes where, and what is refused."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.errors import PlacementError, SpecError
from hetero.pipeline.planning import Planner
from hetero.scheduler import to_json
from hetero.spec.device_maps import Whereabouts, whereabouts
from tests.experts.architectures import WORDS, tiny
from tests.pretrained.support import hf, spec_of
from tests.scheduler.clusters import cluster, node

GIB = 1 << 30
IDS = torch.randint(2, WORDS, (4, 9), generator=torch.Generator().manual_seed(0))
LAYERS = 4


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    plain = tiny("MixtralForCausalLM", num_hidden_layers=LAYERS, tie_word_embeddings=True)
    plain.save_pretrained(folder)
    return folder, plain


@pytest.fixture(scope="module")
def sizes(saved):
    """The bytes of what every token uses, and of one layer's experts."""
    weights = {**dict(saved[1].named_parameters()), **dict(saved[1].named_buffers())}
    experts = sum(weight.nbytes for name, weight in weights.items() if ".experts." in name)
    return sum(weight.nbytes for weight in weights.values()) - experts, experts // LAYERS


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    """Only the config, of 87 GiB in bfloat16."""
    import transformers

    folder = tmp_path_factory.mktemp("huge")
    transformers.MixtralConfig(architectures=["MixtralForCausalLM"]).save_pretrained(folder)
    return folder


def spec_with(folder, device_map, device="cuda", **fields):
    module = hf("m", "Model", folder, {"input_ids": "ids", "labels": "ids"})
    module |= {"device_map": device_map, "device": device}
    inputs = {"ids": {"dtype": "int64", "shape": [-1, -1]}}
    return spec_of(module, inputs=inputs, outputs="m.logits", fallback="cpu", **fields)


def planned(spec, *nodes):
    planner, resources = Planner(spec), cluster(*nodes)
    planner.choose_devices(resources)
    return planner.spec.modules[0], planner.schedule(resources)


def machine(name, memory, gpu_memory=None):
    gpus = (gpu_memory * GIB,) if gpu_memory else ()
    return replace(node(name, gpus=len(gpus)), memory=memory * GIB, gpu_memory=gpus)


@pytest.mark.parametrize(
    ("places", "path", "expected"),
    [
        ({"": "cuda", "*.experts": "host"}, "a.1.experts.up", ("cuda", True)),
        ({"": "cuda", "*.experts": "host"}, "a.1.shared_experts", ("cuda", False)),
        ({"*.experts": "host", "a.1.experts": "cuda"}, "a.1.experts", ("cuda", False)),
        ({"a.*": "cuda", "a.1": "cpu"}, "a.1.norm", ("cpu", False)),
        ({"a.*": "cuda", "*.experts": "host"}, "a.1.experts", ("cuda", True)),
        ({"*.experts": "cpu", "a.[0-3].*experts": "cpu:1"}, "a.2.experts", ("cpu:1", False)),
        ({"*.experts": "cpu", "a.[0-3].*experts": "cpu:1"}, "a.12.experts", ("cpu", False)),
        ({"a": "host"}, "ab", (None, False)),
    ],
)
def test_which_key_decides(places, path, expected):
    assert whereabouts(path, places) == Whereabouts(*expected)


@pytest.mark.parametrize(
    ("device_map", "cause"),
    [
        (
            {"*.expert": "host"},
            r"'\*\.expert' matches no .* nearest names are 'model.layers.0.mlp.experts'",
        ),
        (
            {"*.embed_tokens": "host"},
            "'model.embed_tokens.weight' on the host and 'lm_head.weight'",
        ),
        ({"*.experts": "hots"}, "did you mean 'host'"),
        ({"*.experts": "host", "*.mlp.ex*": "cpu"}, "both match 'model.layers.0.mlp.experts'"),
    ],
)
def test_refusals(saved, device_map, cause):
    with pytest.raises(SpecError, match=cause):
        hetero.plan(spec_with(saved[0], device_map), in_process=True)
    with pytest.raises(SpecError, match=cause):
        hetero.distribute(saved[1], device_map, in_process=True)


@pytest.mark.parametrize(
    ("device_map", "device"), [({"*.experts": "host"}, "cuda"), ("auto", None)]
)
def test_the_gpus_settings_reach_a_model_that_is_alone_on_it(saved, device_map, device):
    spec = spec_with(saved[0], device_map, device, workers={"cuda": {"replicas": 2}})
    (worker,) = hetero.plan(spec, in_process=True).workers
    assert (worker.name, len(worker.replicas)) == ("m", 2)


def test_patterns_are_limited(saved):
    with pytest.raises(SpecError, match="101 keys have a"):
        hetero.plan(spec_with(saved[0], {f"*.{n}": "host" for n in range(101)}), in_process=True)


def test_the_plan_counts_each_memory_apart(saved, sizes):
    dense, experts = sizes
    device_map = {"*.experts": "host", "model.layers.0.mlp.experts": "cpu"}
    plan = hetero.plan(spec_with(saved[0], device_map), in_process=True)
    assert {worker["name"]: worker["memory"] for worker in to_json(plan)["workers"]} == {
        "m": {"gpu": dense, "host": 3 * experts},
        "m/cpu": {"gpu": 0, "host": experts},
    }
    assert ["m/cpu", "0", "B", "72.0", "KiB"] in map(str.split, str(plan).splitlines())


@pytest.mark.parametrize("fitting", [0, 1, 3, 4])
def test_auto_gives_the_gpu_what_every_token_uses_and_then_experts(saved, sizes, fitting):
    dense, experts = sizes
    limits = {"cuda": dense + fitting * experts + 100}
    spec = spec_with(saved[0], "auto", None, max_memory=limits)
    module, plan = planned(spec, machine("one", 8, gpu_memory=8))
    expected = {f"model.layers.{n}.mlp.experts": "host" for n in range(fitting, LAYERS)}
    assert (module.device, module.places) == ("cuda", expected)
    assert [worker.name for worker in plan.workers] == ["m"]
    assert hetero.auto_device_map(saved[1], limits, in_process=True) == {"": "cuda"} | expected


def test_a_block_that_does_not_fit_the_gpu_takes_its_experts_along(saved, sizes):
    spec = spec_with(saved[0], "auto", max_memory={"cuda": sizes[0] - 1000})
    with hetero.Pipeline(spec, in_process=True) as pipeline, torch.no_grad():
        places = pipeline.spec.modules[0].places
        assert set(places) == {
            "model.layers.3",
            *(f"model.layers.{n}.mlp.experts" for n in range(3)),
        }
        assert 0 < pipeline.plan.workers[0].memory.gpu <= sizes[0] - 1000
        assert_close(pipeline(IDS)["m.logits"], saved[1](IDS).logits)


def test_auto_counts_the_modules_beside_it_and_a_gpu_that_has_no_stated_limit(huge):
    spec = spec_with(huge, "auto", dtype="bfloat16", max_memory={"cpu": "200GiB"})
    wide = {"in_features": 32000, "out_features": 200_000}
    spec["modules"].append({"name": "head", "type": "Linear", "args": wide, "inputs": "m.logits"})
    _, plan = planned(spec, machine("card", 256, gpu_memory=24))
    assert 18 * GIB < plan.workers[0].memory.gpu < 21.1 * GIB


def test_auto_goes_on_to_other_nodes_where_the_host_is_too_small(huge):
    nodes = machine("card", 32, gpu_memory=24), machine("a", 32), machine("b", 32)
    module, plan = planned(spec_with(huge, "auto", dtype="bfloat16"), *nodes)
    assert set(module.places.values()) == {"host", "cpu", "cpu:1"}
    assert all(key.endswith(".experts") for key in module.places)
    assert sorted(worker.replicas[0].node for worker in plan.workers) == ["a", "b", "card"]
    assert all(worker.memory.host < 32 * GIB for worker in plan.workers)
    assert 18 * GIB < plan.workers[0].memory.gpu < 24 * GIB


def test_declared_experts_go_to_a_node_that_has_the_memory(huge):
    spec = spec_with(huge, {"*.experts": "cpu"}, dtype="bfloat16")
    _, plan = planned(spec, machine("card", 32, gpu_memory=24), machine("large", 128))
    assert [worker.replicas[0].node for worker in plan.workers] == ["card", "large"]


@pytest.mark.parametrize("device_map", ["auto", {"*.experts": "host"}, {"*.experts": "cpu"}])
def test_a_model_that_fits_nowhere_is_refused_without_its_weights(huge, device_map):
    with pytest.raises(PlacementError, match=r"fits nowhere: it needs 8[47]\.0 GiB"):
        planned(spec_with(huge, device_map, dtype="bfloat16"), machine("card", 32, gpu_memory=24))


def test_host_parts_in_the_caller_start_no_worker_and_leave_a_plain_model(saved):
    model = hetero.distribute(copy.deepcopy(saved[1]), {"*.experts": "host"})
    assert hetero.workers(model) == []
    assert list(model.state_dict()) == list(saved[1].state_dict())
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(copied(IDS).logits, model(IDS).logits)
    model.close()
    hetero.gather(model)
    assert list(map(type, model.modules())) == list(map(type, saved[1].modules()))
    assert not hasattr(model, "close")
    assert torch.equal(model(IDS).logits, saved[1](IDS).logits)
