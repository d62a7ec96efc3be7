"""What a spec sent over REST may name, and how large it and any other body may be."""

import gzip
import json
import sys

import pytest

from tests.api.support import ALLOWED, assert_error, one_module, without_cluster


def plan(spec, **settings):
    return without_cluster(**settings).post("/v1/plan", json=spec)


def test_a_plan_needs_no_cluster():
    assert plan(one_module("ReLU")).json()["workers"][0]["modules"] == ["y"]


def test_the_servers_fallback_overrides_the_spec():
    spec = one_module("ReLU")
    spec["modules"][0]["device"] = "cuda"
    assert plan(spec, fallback="cpu").json()["workers"][0]["declared_device"] == "cuda"


@pytest.mark.parametrize("route", ["/v1/plan", "/v1/pipelines"])
def test_a_foreign_type_is_refused_without_being_imported(route, tmp_path, monkeypatch):
    (tmp_path / "never_imported.py").write_text("from torch.nn import ReLU")
    monkeypatch.syspath_prepend(tmp_path)
    response = without_cluster().post(route, json=one_module("never_imported:ReLU"))
    assert_error(response, 403, "--allow-import", field="modules.y.type")
    assert "never_imported" not in sys.modules


@pytest.mark.parametrize(
    ("type_name", "status"),
    [
        (f"{ALLOWED}:make_relu", 200),
        (f"{ALLOWED}:system", 403),
        (f"{ALLOWED}:Linear", 403),
        (f"{ALLOWED}:time.sleep", 403),
        (f"{ALLOWED}:an_instance", 403),
        (f"{ALLOWED}_too:make_relu", 403),
        (f"{ALLOWED}.__main__:main", 403),
        ("tests.api:allowed.make_relu", 403),
        (f"{ALLOWED}:Missing", 422),
    ],
)
def test_an_allowed_package_gives_only_what_it_defines(type_name, status):
    assert plan(one_module(type_name), allow_import=[ALLOWED]).status_code == status


@pytest.mark.parametrize(
    ("name", "allowed", "status"),
    [("shifted", [ALLOWED], 200), ("shifted", [], 403), ("system", [ALLOWED], 403)],
)
def test_a_function_is_held_to_the_same_rule(name, allowed, status):
    spec = one_module("", modules=[{"name": "y", "function": f"{ALLOWED}:{name}"}])
    response = plan(spec, allow_import=allowed)
    assert response.status_code == status
    assert status == 200 or response.json()["field"] == "modules.y.function"


def test_files_outside_the_allowed_folders_are_refused_alike_whether_they_exist(tmp_path):
    allowed = tmp_path / "models"
    allowed.mkdir()
    (tmp_path / "private").write_text("")
    (allowed / "link").symlink_to(tmp_path / "private")
    outside = [tmp_path / "private", tmp_path / "absent", tmp_path / "models-too/file"]
    for path in [*map(str, outside), "../private", "link", f"{allowed}/../private", "a\0b"]:
        response = plan(one_module("ReLU", weights=path), allow_folder=[allowed])
        assert_error(response, 403, "--allow-folder", field="weights")
    assert_error(plan(one_module("ReLU", weights=str(allowed / "file"))), 403)


@pytest.mark.parametrize(
    ("name", "allow_hub"),
    [("distilbert/distilgpt2", False), ("/tmp", True), ("../x", True), ("tests/api", True)],
)
def test_pretrained_models_need_the_operators_leave(name, allow_hub):
    response = plan(one_module("hf.Model", {"name": name}), allow_hub=allow_hub)
    assert_error(response, 403, "--allow-hub", field="modules.y.args.name")


def relus(count):
    return [{"name": f"m{index}", "type": "ReLU"} for index in range(count)]


@pytest.mark.parametrize(
    ("spec", "limit"),
    [
        (one_module("ReLU", modules=relus(1001)), "MAX_MODULES"),
        (one_module("ReLU", workers={"cpu": {"replicas": 33}}), "MAX_WORKERS"),
        (one_module("GRU", {"input_size": 1, "hidden_size": 1, "num_layers": 10**9}), "MAX_LAYERS"),
        (one_module("Transformer", {"num_decoder_layers": 10**9}), "MAX_LAYERS"),
        (
            one_module("ReLU", modules=[r | {"type": "Transformer"} for r in relus(11)]),
            "MAX_LAYERS",
        ),
        (one_module("Linear", {"in_features": 10**6, "out_features": 10**6}), "MAX_WEIGHT_BYTES"),
        (one_module("ReLU", {"padding": "x" * 2**20}), "MAX_SPEC_BYTES"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_spec_past_a_limit_is_refused_and_the_limit_named(spec, limit):
    assert_error(without_cluster().post("/v1/pipelines", json=spec), 413, f"HETERO_{limit}")


def test_each_replica_counts_towards_the_weights():
    spec = one_module("Linear", {"in_features": 10, "out_features": 10, "bias": False})
    assert plan(spec, max_weight_bytes=400).status_code == 200
    assert_error(plan(spec | {"workers": {"cpu": {"replicas": 2}}}, max_weight_bytes=400), 413)


def test_args_cannot_move_a_module_off_the_meta_device():
    spec = one_module("Linear", {"in_features": 10**6, "out_features": 10**6, "device": "cpu"})
    assert_error(plan(spec), 422, field="modules.y.args.device")


@pytest.mark.parametrize(
    ("text", "status", "word"),
    [
        ("a: &a [x]\nb: [" + "*a, " * 101 + "]", 413, "aliases"),
        ("[" * 33 + "]" * 33, 413, "nested"),
        ("name: !!python/name:math.pi ''", 400, "python/name"),
    ],
    ids=["aliases", "nesting", "tag"],
)
def test_yaml_is_bounded_and_never_evaluated(text, status, word):
    assert_error(without_cluster().post("/v1/plan", content=text), status, word)


def test_a_body_is_bounded_with_no_length_and_after_decompression():
    http = without_cluster(max_spec_bytes=10_000)
    assert_error(http.post("/v1/plan", content=iter([b" " * 6000] * 2)), 413, "10,000")
    bomb = gzip.compress(b" " * 5_000_000)
    assert len(bomb) < 10_000
    assert_error(http.post("/v1/plan", content=bomb, headers={"Content-Encoding": "gzip"}), 413)
    assert_error(http.post("/v1/plan", content=bomb, headers={"Content-Encoding": "br"}), 400)


def test_bodies_share_a_budget_that_each_gives_back():
    http = without_cluster(max_body_bytes=1000, max_buffered_bytes=1000)
    text = json.dumps(one_module("ReLU"))
    assert_error(http.post("/v1/plan", content=text.ljust(1001)), 429, "HETERO_MAX_BUFFERED_BYTES")
    for _ in range(2):
        assert http.post("/v1/plan", content=text.ljust(1000)).status_code == 200
