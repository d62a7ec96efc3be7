"""An edit of a served pipeline, by PUT or on the command line, keeps what it has learned."""

import contextlib
import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import hetero
from hetero.errors import CheckpointError, ConflictError, InputError
from tests.pretrained.support import save
from tests.server import Server

VERSION_2 = Path(__file__).parent / "state-version-2"
X = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
CODE = """from torch import nn
class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x * {})
"""


def spec_of(name="p", kind="Linear", after="Tanh", lr=0.01, **fields):
    return {
        "name": name,
        "inputs": {"x": {"shape": [-1, 2]}},
        "modules": [
            {"name": "y", "type": kind, "args": {"in_features": 2, "out_features": 1}},
            {"name": "z", "type": after},
            {"name": "cost", "type": "L1Cost"},
        ],
        "outputs": ["y"],
        "loss": "cost",
        "optimizer": {"type": "SGD", "args": {"lr": lr, "momentum": 0.9}},
        **fields,
    }


def trained(start, rates):
    model = torch.nn.ModuleDict({"y": torch.nn.Linear(2, 1)})
    model.load_state_dict(start)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    for optimizer.param_groups[0]["lr"] in rates:
        optimizer.zero_grad()
        model["y"](X).tanh().abs().sum().backward()
        optimizer.step()
    return dict(model.state_dict())


def weights(value):
    return {"y.weight": torch.full((1, 2), float(value)), "y.bias": torch.zeros(1)}


@pytest.fixture(scope="module", params=["memory", "folder"])
def served(request, tmp_path_factory):
    files = tmp_path_factory.mktemp("files")
    state = ["--state-dir", files / "state"] if request.param == "folder" else []
    with Server("--in-process", "--allow-folder", files, *state) as server:
        yield server, files


@pytest.fixture
def client(served):
    with hetero.Client(served[0].url, trust_env=False) as client:
        yield client
        for each in client.pipelines():
            client.delete(each["name"])


@pytest.mark.parametrize(
    "edit", [{"batching": {}}, {"workers": {"cpu": {"replicas": 2}}}, {"lr": 0.1}, {}], ids=str
)
def test_put_keeps_the_weights_the_optimizer_the_step_and_the_keys(client, edit):
    client.create(spec_of())
    start = client.state_dict("p")
    answers = [client.train("p", {"x": X}, key=key) for key in "ab"]
    before = client.describe("p")
    after = client.replace("p", spec_of(**edit))
    assert (after["step"], after["weights_digest"]) == (2, before["weights_digest"])
    assert client.train("p", {"x": X}, key="a") == answers[0]
    assert client.train("p", {"x": X})["step"] == 3
    assert client.describe("p")["weights_digest"] not in (None, before["weights_digest"])
    assert_close(client.state_dict("p"), trained(start, [0.01, 0.01, edit.get("lr", 0.01)]))


@pytest.mark.parametrize("how", ["trained", "uploaded"])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"after": "ReLU"}, "module 'z'"),
        ({"optimizer": "Adam"}, "optimizer's class"),
        ({"dtype": "bfloat16"}, "input 'x'"),
        ({"seed": 1}, "the seed"),
    ],
)
def test_put_of_another_model_needs_reset(client, how, edit, cause):
    client.create(spec_of())
    client.train("p", {"x": X}) if how == "trained" else client.load_state_dict("p", weights(3))
    before = client.describe("p")
    with pytest.raises(ConflictError, match=rf"{cause}.*\?reset=true"):
        client.replace("p", spec_of(**edit))
    assert client.describe("p") == before
    after = client.replace("p", spec_of(**edit), reset=True)
    assert after["step"] == 0 and after["weights_digest"] != before["weights_digest"]


def test_a_new_weights_file_is_rolled_out_unless_it_would_discard_training(client, served):
    file = served[1] / "model.safetensors"
    spec = spec_of(weights=str(file))
    for value in (1, 2):
        save_file(weights(value), file)
        client.create(spec) if value == 1 else client.replace("p", spec)
        assert_close(client.state_dict("p"), weights(value))
    client.train("p", {"x": X})
    assert client.replace("p", spec)["step"] == 1
    save_file(weights(3), file)
    with pytest.raises(ConflictError, match="initial weights"):
        client.replace("p", spec)
    save_file(client.state_dict("p"), file)
    assert client.replace("p", spec)["step"] == 1


def test_autocast_keeps_what_was_learned_and_the_types_that_are_served(client):
    client.create(spec_of())
    client.train("p", {"x": X})
    expected = client.run("p", {"x": X})["y"]
    client.replace("p", spec_of(autocast="bfloat16"))
    found = client.run("p", {"x": X})["y"]
    assert found.dtype is torch.float32 and not torch.equal(found, expected)
    assert_close(found, expected, rtol=0.05, atol=0.02)
    client.replace("p", spec_of(autocast="float16"))
    result = client.train("p", {"x": X})
    assert (result["step"], result["loss_scale"], result["skipped"]) == (2, 2**16, True)


def test_no_step_is_lost_while_the_pipeline_is_replaced(client):
    client.create(spec_of())
    start = client.state_dict("p")
    with ThreadPoolExecutor(3) as pool:
        steps = [pool.submit(client.train, "p", {"x": X}) for _ in range(150)]
        for size in (2, 3, 4):
            client.replace("p", spec_of(batching={"max_size": size}))
    assert sorted(each.result()["step"] for each in steps) == list(range(1, 151))
    assert_close(client.state_dict("p"), trained(start, [0.01] * 150))


def test_uploaded_weights_are_logged_by_their_digest_and_bad_ones_refused(client, served):
    client.create(spec_of())
    client.load_state_dict("p", weights(5))
    digest = client.describe("p")["weights_digest"]
    with hetero.Pipeline(spec_of(), in_process=True) as local:
        local.load_state_dict(weights(5))
        assert local.digest_of_weights() == digest
    with pytest.raises(InputError, match="nan"):
        client.load_state_dict("p", weights("nan"))
    assert client.describe("p")["weights_digest"] == digest
    assert f"was given weights_digest {digest}" in served[0].log


class Restarts:
    def __init__(self, folder):
        self.folder = folder

    def server(self, spec, *flags):
        (self.folder / "spec.json").write_text(json.dumps(spec))
        state = "--state-dir", self.folder / "state"
        return Server(self.folder / "spec.json", "--in-process", *state, *flags)

    def refusal(self, spec):
        server = self.server(spec).launch()
        assert server.process.wait(120) == 2
        return server.log


@pytest.fixture
def restarts(tmp_path):
    return Restarts(tmp_path)


def client_of(server):
    return hetero.Client(server.url, trust_env=False)


def test_an_edit_on_the_command_line_follows_the_same_rule(restarts):
    with restarts.server(spec_of()) as server, client_of(server) as client:
        start = client.state_dict("p")
        first = client.train("p", {"x": X}, key="first")
        server.kill()  # so its step must be repeated, and with the rate that it had
    with restarts.server(spec_of(lr=0.1, batching={})) as server, client_of(server) as client:
        assert client.train("p", {"x": X}, key="first") == first
        client.train("p", {"x": X})
        assert_close(client.state_dict("p"), trained(start, [0.01, 0.1]))
    assert "module 'z' changed" in restarts.refusal(spec_of(after="ReLU"))
    assert "initial weights changed" in restarts.refusal(spec_of(weights=rollout(restarts, 1)))
    assert "cannot read" in restarts.refusal(spec_of(weights="gone.safetensors"))


def rollout(restarts, version):
    save_file(weights(version), path := restarts.folder / f"v{version}.safetensors")
    return str(path)


def test_an_edit_on_the_command_line_leaves_a_rollout_standing(restarts):
    flags, first = ("--allow-folder", restarts.folder), rollout(restarts, 1)
    with restarts.server(spec_of(weights=first), *flags) as server, client_of(server) as client:
        client.replace("p", spec_of(weights=rollout(restarts, 2), after="ReLU"))
    edited = spec_of(weights=first, lr=0.5, batching={"max_size": 7})
    with restarts.server(edited, *flags) as server, client_of(server) as client:
        assert_close(client.state_dict("p"), weights(2))
        spec = client.describe("p")["spec"]
        assert (spec["batching"]["max_size"], spec["modules"][1]["type"]) == (7, "ReLU")
    save_file(weights(3), first)
    with restarts.server(edited, *flags) as server, client_of(server) as client:
        assert_close(client.state_dict("p"), weights(3))


def test_edited_code_is_never_replayed_and_a_clean_stop_leaves_nothing_to_replay(restarts):
    code, spec = restarts.folder / "edited_model.py", spec_of(kind="edited_model:Scaled")
    code.write_text(CODE.format(1))
    with restarts.server(spec) as server, client_of(server) as client:
        client.train("p", {"x": X})
        acknowledged = client.state_dict("p")
        server.kill()
    code.write_text(CODE.format(10.0))
    assert "the code of module 'y' changed" in restarts.refusal(spec)
    code.write_text("# A comment changes nothing.\n" + CODE.format(1))
    with restarts.server(spec):
        pass
    code.write_text(CODE.format(10.0))
    with restarts.server(spec) as server, client_of(server) as client:
        assert_close(client.state_dict("p"), acknowledged, rtol=0, atol=0)
        client.train("p", {"x": X})
        acknowledged = client.state_dict("p")
        server.kill()
    with restarts.server(spec) as server, client_of(server) as client:
        assert_close(client.state_dict("p"), acknowledged, rtol=0, atol=0)


@pytest.mark.parametrize("edit", ["", "batching: {}\n", None])
def test_a_folder_of_version_2_opens_whole_and_goes_on(tmp_path, edit):
    shutil.copytree(VERSION_2, tmp_path, dirs_exist_ok=True)
    spec, state = tmp_path / "spec.yaml", tmp_path / "state"
    spec.write_text(spec.read_text() + (edit or ""))
    server = Server(*[spec] * (edit is not None), "--in-process", "--state-dir", state)
    batch = {"ids": [[13, 13, 7], [1], [26]]}
    with server, client_of(server) as client:
        assert_close(client.state_dict("bags"), load_file(tmp_path / "acknowledged.safetensors"))
        assert client.train("bags", batch, key="step-14")["step"] == 14
        assert client.train("bags", batch)["step"] == 15
        later = client.state_dict("bags")
        server.kill()
        server.start()
        assert_close(client.state_dict("bags"), later, rtol=0, atol=0)
    modes = [stat.S_IMODE((state / e).stat().st_mode) for e in ("state.sqlite3", "snapshots")]
    assert modes == [0o600, 0o700]


def test_steps_of_version_2_are_repeated_with_no_backward_from_a_factor_of_0(tmp_path):
    shutil.copytree(f"{VERSION_2}-zero-factor", tmp_path, dirs_exist_ok=True)
    acknowledged = load_file(tmp_path / "acknowledged.safetensors")
    server = Server("--in-process", "--state-dir", tmp_path / "state")
    with server, client_of(server) as client:
        assert_close(client.state_dict("p"), acknowledged)
        assert client.train("p", {"x": X})["step"] == 4
        later = client.state_dict("p")
        assert_close(later["b.weight"], acknowledged["b.weight"] * 0.95)  # decayed, as in torch
        server.kill()
        server.start()
        assert_close(client.state_dict("p"), later, rtol=0, atol=0)


def test_a_pipeline_that_has_learned_nothing_starts_from_the_present_code(restarts):
    code, spec = restarts.folder / "built_model.py", spec_of(kind="built_model:Scaled")
    start = (
        "    def reset_parameters(self):\n        self.weight.data[:] = self.bias.data[:] = {}\n"
    )
    for value in (2, 100.0, 3):
        code.write_text(CODE.format(1) + start.format(value))
        with restarts.server(spec) as server, client_of(server) as client:
            assert client.state_dict("p")["y.bias"].item() == value


def test_a_pipeline_that_has_learned_nothing_has_its_folders_present_weights(restarts):
    folder = restarts.folder / "model"
    module = {"name": "m", "type": "hf.Model", "args": {"name": str(folder)}}
    spec = {"name": "p", "inputs": {"ids": {"dtype": "int64"}}, "modules": [module]}
    model, key = save(folder, "BertModel"), "embeddings.LayerNorm.bias"
    for value in (1, 2):
        model.get_parameter(key).data.fill_(value)
        model.save_pretrained(folder)
        with restarts.server(spec) as server, client_of(server) as client:
            assert (client.state_dict("p")[f"m.model.{key}"] == value).all()


def test_trained_weights_are_not_rounded_by_an_edit(restarts):
    rounded = spec_of(optimizer=None)
    rounded["modules"][0]["quantize"] = "int8"
    with restarts.server(spec_of()) as server, client_of(server) as client:
        client.train("p", {"x": X})
        with pytest.raises(ConflictError, match="quantize would round those of module 'y'"):
            client.replace("p", rounded)
    assert "quantize would round" in restarts.refusal(rounded)


@pytest.mark.parametrize(
    ("kind", "added"),
    [("Adam", {"amsgrad": True}), ("RMSprop", {"momentum": 0.9, "centered": True})],
)
def test_an_optimizers_new_argument_gets_its_state(client, kind, added):
    client.create(spec_of(optimizer={"type": kind}))
    client.train("p", {"x": X})
    before = client.state_dict("p")
    client.replace("p", spec_of(optimizer={"type": kind, "args": added}))
    assert client.train("p", {"x": X})["step"] == 2
    assert 0 < (client.state_dict("p")["y.bias"] - before["y.bias"]).abs() < 1


def test_a_trained_table_can_be_frozen_and_sharded_and_keeps_its_digest(restarts):
    args = {"num_embeddings": 1000, "embedding_dim": 3, "sparse": True}
    table = {"name": "rows", "type": "Embedding", "args": args}
    spec = spec_of(inputs={"ids": {"dtype": "int64"}}, optimizer="Adagrad", outputs=["rows"])
    cost = spec["modules"][-1]
    with restarts.server(spec | {"modules": [table, cost]}) as server, client_of(server) as client:
        client.train("p", {"ids": torch.tensor([1, 999])})
        expected = client.state_dict("p"), client.describe("p")["weights_digest"]
    for edit in ({"frozen": True}, {"frozen": True, "shards": 3}):
        edited = spec | {"modules": [table | edit, cost], "optimizer": None}
        with restarts.server(edited) as server, client_of(server) as client:
            assert_close(client.state_dict("p"), expected[0], rtol=0, atol=0)
            assert client.describe("p")["weights_digest"] == expected[1]


def two_layers(sparse, optimizer, **of_table):
    args = {"num_embeddings": 9, "embedding_dim": 2, "sparse": sparse}
    table = {"name": "rows", "type": "Embedding", "args": args, **of_table}
    spec = spec_of(inputs={"ids": {"dtype": "int64"}}, optimizer=optimizer)
    return spec | {"modules": [table, *spec["modules"]]}


@pytest.mark.parametrize(
    ("kind", "args", "sparse"),
    [("Adam", {}, False), ("Adagrad", {"initial_accumulator_value": 0.5}, True)],
)
@pytest.mark.parametrize("how", ["put", "restart"])
def test_a_frozen_module_goes_on_from_its_optimizer_state(restarts, how, kind, args, sparse):
    layers = {"rows": torch.nn.Embedding(9, 2, sparse=sparse), "y": torch.nn.Linear(2, 1)}
    model = torch.nn.ModuleDict(layers)
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, **args)
    stages = [({}, [1, 8]), ({"frozen": True}, [2]), ({"frozen": True, "shards": 2}, [3])]
    client = None
    with contextlib.ExitStack() as stack:
        for number, (edit, ids) in enumerate([*stages, ({}, [1, 4])]):
            spec = two_layers(sparse, {"type": kind, "args": args | {"lr": 0.1}}, **edit)
            if number and how == "put":
                client.replace("p", spec)
            else:
                stack.close()
                client = stack.enter_context(client_of(stack.enter_context(restarts.server(spec))))
            if not number:
                model.load_state_dict(client.state_dict("p"))
            model["rows"].requires_grad_(not edit)
            for _ in range(2):
                client.train("p", {"ids": torch.tensor(ids)})
                optimizer.zero_grad()
                model["y"](model["rows"](torch.tensor(ids))).tanh().abs().sum().backward()
                optimizer.step()
        assert_close(client.state_dict("p"), dict(model.state_dict()))


def test_state_that_shards_cannot_divide_is_refused_and_kept(client):
    client.create(two_layers(False, "Adafactor"))
    client.train("p", {"ids": torch.tensor([1, 8])})
    with pytest.raises(CheckpointError, match="cannot be divided among shards"):
        client.replace("p", two_layers(False, "Adafactor", frozen=True, shards=2))
    assert client.train("p", {"ids": torch.tensor([1])})["step"] == 2


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


def test_a_buffer_that_inference_changes_shows_in_the_digest_and_survives_a_stop(restarts):
    spec = {
        "name": "p",
        "inputs": {"x": {}},
        "modules": [{"name": "y", "type": f"{__name__}:Counting"}],
    }
    with restarts.server(spec) as server, client_of(server) as client:
        digests = set()
        for _ in range(3):
            client.run("p", {"x": X})
            digests.add(client.describe("p")["weights_digest"])
        assert len(digests) == 3
    with restarts.server(spec) as server, client_of(server) as client:
        assert client.state_dict("p")["y.calls"] == 3
