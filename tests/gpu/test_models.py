"""Training, serving and splitting real architectures, against plain torch on the same device."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import hetero
from hetero.errors import ModuleError
from hetero.split.results.kept_tensors import is_unread
from tests.gpu import models
from tests.gpu.models import CLASSES, WORDS
from tests.jobs.rows import run_job
from tests.server import Server

CLOSE = {"rtol": 1e-3, "atol": 1e-4, "check_device": False}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def bert(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    bert = models.classifier(folder)
    weights = {bert.prefix + name: each for name, each in bert.plain.state_dict().items()}
    save_file(weights, folder / "pipeline.weights")
    bert.spec = {
        "name": "bert",
        "inputs": {"ids": {"dtype": "int64"}, "label": {"dtype": "int64"}},
        "modules": [
            {"name": "model", **bert.entry, "inputs": {"input_ids": "ids"}, "device": device},
            {"name": "error", "type": "CrossEntropyLoss", "inputs": ["model.logits", "label"]},
        ],
        "outputs": ["model.logits"],
        "weights": str(folder / "pipeline.weights"),
        "loss": {"error": 1.0},
        "optimizer": {"type": "SGD", "args": {"lr": 0.1, "momentum": 0.9}},
        "batching": {"max_size": 16},
    }
    bert.plain.to(device)
    return bert


@pytest.fixture(scope="module")
def server(bert, tmp_path_factory):
    path = tmp_path_factory.mktemp("server") / "bert.json"
    path.write_text(json.dumps(bert.spec))
    with Server(path) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    with hetero.Client(server.url, trust_env=False) as connected:
        yield connected


def test_merged_requests_match_and_a_bad_id_fails_alone_without_a_restart(
    bert, server, client, device
):
    def ask(ids):
        try:
            return client.run("bert", {"ids": ids})["model.logits"]
        except ModuleError as error:
            return error

    def pids():
        return [each["pid"] for each in server.http.get("/v1/pipelines/bert").json()["workers"]]

    requests, before = list(torch.randint(WORDS, (64, 1, 24))), pids()
    for ids in requests[::8]:
        ids[0, 3] = WORDS
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(ask, requests))
    for number, (ids, answer) in enumerate(zip(requests, answers, strict=True)):
        if number % 8:
            assert_close(answer, bert.plain(ids.to(device))["logits"].detach(), **CLOSE)
        else:
            assert isinstance(answer, ModuleError) and "out of range" in str(answer)
    assert pids() == before


def test_a_job_gives_each_row_its_answer_and_skips_a_bad_id(bert, ray_cluster, device, tmp_path):
    ids = torch.randint(WORDS, (200, 24))
    rows = [{"number": number, "ids": row} for number, row in enumerate(ids.tolist())]
    rows[70]["ids"][3] = WORDS
    data, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with hetero.Pipeline(bert.spec) as pipeline:
        assert run_job(pipeline, data, output, ["number"], skip=True, size=32)["skipped"] == 1
    found = [json.loads(line) for line in output.read_text().splitlines()]
    numbers = [each["number"] for each in found]
    assert numbers == [*range(70), *range(71, 200)]
    expected = bert.plain(ids[numbers].to(device))["logits"].detach()
    assert_close(torch.tensor([each["model.logits"] for each in found]), expected, **CLOSE)


def test_training_matches_and_a_bad_class_changes_nothing(bert, client, device):
    plain = copy.deepcopy(bert.plain).train()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for micro_batches in (1, 4, 2):
        ids, label = torch.randint(WORDS, (16, 24)), torch.randint(CLASSES, (16,))
        with pytest.raises(ModuleError, match=r"'error'.*(out of range|out of bounds)"):
            client.train("bert", {"ids": ids, "label": label + CLASSES})
        loss = nn.functional.cross_entropy(plain(ids.to(device))["logits"], label.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        result = client.train("bert", {"ids": ids, "label": label}, micro_batches=micro_batches)
        assert result["loss"] == pytest.approx(loss.item(), rel=1e-3) and "note" not in result
    trained = plain.eval()(ids.to(device))["logits"].detach()
    assert_close(client.run("bert", {"ids": ids})["model.logits"], trained, **CLOSE)


@pytest.fixture(scope="module")
def llama(ray_cluster, device):
    """The split model and the plain one. Small modules ride along, to spare a worker's start."""
    model, blocks = models.language_model()
    model.recurrent = models.Recurrent().eval()
    model.facts, model.layout = models.Facts(), models.Layout(4, 8)
    plain = copy.deepcopy(model).to(device)
    hetero.distribute(model, dict.fromkeys([blocks, "recurrent", "facts", "layout"], device))
    yield model, plain
    hetero.close(model)


def assert_same_gradients(model, plain):
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:
            assert_close(ours.grad.clone(), theirs.grad, **CLOSE, msg=name)


def test_a_split_model_gives_the_same_logits_and_gradients(llama, device):
    (model, plain), ids = llama, torch.randint(WORDS, (16, 64))  # 512 KiB of hidden states
    logits = [model(ids)["logits"], plain(ids.to(device))["logits"]]
    for each in logits:
        nn.functional.cross_entropy(each.mT, ids.to(each.device)).backward()
    assert_close(*logits, **CLOSE)
    assert_same_gradients(model, plain)


@pytest.mark.skipif(not models.HAS_TRANSFORMERS, reason="needs transformers")
def test_a_split_model_generates_with_its_cache(llama, device):
    (model, plain), ids = llama, torch.randint(WORDS, (2, 8))
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    theirs = plain.generate(ids.to(device), **options)
    assert_close(model.generate(ids, **options).logits, theirs.logits, **CLOSE)


@pytest.mark.skipif(not models.HAS_TRANSFORMERS, reason="needs transformers")
def test_a_long_cache_stays_on_its_worker_and_beam_search_reads_it(llama, device):
    (model, plain), ids = llama, torch.randint(WORDS, (2, 48))
    options = {"max_new_tokens": 4, "return_dict_in_generate": True}
    ours = model.generate(ids, **options).past_key_values.layers[0].keys
    assert is_unread(ours)
    theirs = plain.generate(ids.to(device), **options).past_key_values.layers[0].keys
    assert_close(ours, theirs, **CLOSE)
    options |= {"num_beams": 3, "output_logits": True}
    theirs = plain.generate(ids.to(device), **options)
    assert_close(model.generate(ids, **options).logits, theirs.logits, **CLOSE)


def test_an_rnn_in_eval_mode_takes_a_packed_sequence_and_has_gradients(llama, device):
    (model, plain), rows = llama, [torch.randn(length, 4) for length in (5, 3, 2)]
    ours = model.recurrent(pack_sequence(rows))
    with torch.backends.cudnn.flags(enabled=False):  # plain torch refuses it otherwise
        theirs = plain.recurrent(pack_sequence(rows).to(device))
    for each in (ours, theirs):
        each.data.square().sum().backward()
    assert_close(ours.data, theirs.data, **CLOSE)
    assert_same_gradients(model.recurrent, plain.recurrent)
    assert model.layout() == plain.layout() == (device == "cuda")


def test_the_callers_settings_reach_a_split_models_worker(llama):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert llama[0].facts(torch.ones(1))["deterministic"]
    assert not llama[0].facts(torch.ones(1))["deterministic"]
