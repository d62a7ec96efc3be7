"""On a real server with `batching`, each answer is what it would be alone."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from transformers import GPT2Config, GPT2ForSequenceClassification, PreTrainedTokenizerFast

import hetero
from hetero.errors import DeadlineError
from hetero.modules import build, pick, resolve
from hetero.spec import load_spec
from tests.pipeline import modules, row_graphs
from tests.pipeline.row_graphs import audit_after, own, random_chain
from tests.server import Server, wait_until

DEADLINE = 8
BATCHING = {"max_size": 8, "max_wait_ms": 5000}
CHAINS = [random_chain(random.Random(n), f"c{n}", f"x{n}", True) for n in range(40)]
SPEC = {
    "name": "mixed",
    "dtype": "float64",
    "batching": BATCHING,
    "inputs": {"x": {}}
    | {f"x{n}": {} if n % 2 else {"shape": [-1, *shape]} for n, (shape, _) in enumerate(CHAINS)},
    "modules": [module for _, chain in CHAINS for module in chain]
    + [
        {"name": "kept", "type": own("Bookkeeper"), "inputs": "x"},
        {"name": "array", "function": modules.own("doubled"), "inputs": "x"},
        {"name": "audit", "type": own("Audit"), "inputs": "x"},
        {"name": "gated", "type": own("Gated"), "inputs": "x"},
        {"name": "running", "type": own("Along"), "inputs": "x"}
        | {"args": {"how": "cumsum", "dim": 0}},
        {"name": "slow", "type": modules.own("Moody"), "inputs": "x"},
        {"name": "first", "type": "Tanh", "inputs": "x"},
        {"name": "second", "type": "Tanh", "worker": "second"},
    ],
    "outputs": [chain[-1]["name"] for _, chain in CHAINS]
    + ["kept", "array", "audit", "gated", "running", "slow", "second"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(folder):
    allowed = ["--allow-import", row_graphs.__name__, "--allow-import", modules.__name__]
    with Server(*allowed, "--allow-folder", folder, "--deadline", DEADLINE) as server:
        server.create(SPEC)
        yield server


@pytest.fixture(scope="module")
def client(server):
    with hetero.Client(server.url, trust_env=False) as client:
        yield client


def counts(server, name):
    (model,) = server.http.get(f"/v2/models/{name}/stats").json()["model_stats"]
    return model["inference_count"], model["execution_count"]


def at_once(client, name, output, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(
            pool.map(lambda each: client.run(name, each, outputs=[output])[output], requests)
        )


def note_on(client, name, output):
    notes = client.describe(name)["plan"]["notes"]
    return next((note for note in notes if f"for '{output}' run alone" in note), None)


def ask_until_decided(server, client, name, output, make_requests, expect):
    """Checks every answer until requests have been merged, or the plan says why they are not."""

    def ask():
        before, requests = counts(server, name), make_requests()
        assert_close(at_once(client, name, output, requests), list(map(expect, requests)))
        runs = counts(server, name)[1] - before[1]
        return "merged" if runs < len(requests) else note_on(client, name, output)

    return wait_until(ask)


def test_random_chains_answer_as_they_would_alone(server, client):
    spec, generator, outcomes = load_spec(SPEC), torch.Generator().manual_seed(0), []
    for number, (shape, chain) in enumerate(CHAINS):
        own_modules = [each for each in spec.modules if each.name.startswith(f"c{number}_")]
        built = [(m, build(m, resolve(m), seed=0, dtype="float64")) for m in own_modules]

        def plain(request, built=built):
            values = dict(request)
            for each, module in built:
                given = [pick(values[r.partition(".")[0]], r) for r in each.references]
                values[each.name] = module(*given)
            return values[each.name].detach()

        def requests(name=f"x{number}", shape=shape):
            sizes = (1, 2, 1, 1, 2, 1, 1, 1, 1, 1)
            return [{name: torch.randn(n, *shape, generator=generator).double()} for n in sizes]

        output = chain[-1]["name"]
        outcomes.append(ask_until_decided(server, client, "mixed", output, requests, plain))
    assert outcomes.count("merged") > 10
    assert sum("changes when other rows are joined" in each for each in outcomes) > 3
    assert sum("works along axis" in each for each in outcomes) > 3


def rows_of(value):
    return lambda: [{"x": torch.full((1, 3), value).double()} for _ in range(10)]


def random_rows():
    return [{"x": torch.rand(1, 3).double()} for _ in range(10)]


def test_requests_that_are_all_zeros_do_not_pass_a_module_that_mixes(server, client):
    note = ask_until_decided(server, client, "mixed", "running", rows_of(0.0), lambda r: r["x"])
    assert "from module 'running'" in note
    assert "from module &#39;running&#39;" in server.http.get("/status").text


def test_a_trial_changes_nothing_in_the_module(server, client):
    before, _ = counts(server, "mixed")
    assert (
        ask_until_decided(server, client, "mixed", "kept", random_rows, lambda r: r["x"])
        == "merged"
    )
    rows = counts(server, "mixed")[0] - before
    assert client.run("mixed", {"x": [0]}, outputs=["audit"])["audit"] == audit_after(rows)


def test_a_functions_array_is_divided_among_the_requests(server, client):
    arguments = server, client, "mixed", "array", random_rows
    assert ask_until_decided(*arguments, lambda r: 2 * r["x"]) == "merged"


def test_new_weights_get_a_new_trial(server, client):
    arguments = server, client, "mixed", "gated", random_rows
    assert ask_until_decided(*arguments, lambda r: r["x"]) == "merged"
    client.load_state_dict("mixed", client.state_dict("mixed") | {"gated.gate": torch.ones(())})
    assert "from module 'gated'" in ask_until_decided(*arguments, lambda r: 2 * r["x"])


def test_a_batch_that_missed_its_deadline_is_not_run_again(server, client):
    def first_stage_calls():
        lines = server.http.get("/metrics").text.splitlines()
        return next(float(e.split()[-1]) for e in lines if "stage_calls" in e and 'stage="0"' in e)

    def wait_for_refusal(delay):
        time.sleep(delay)
        started = time.monotonic()
        with pytest.raises(DeadlineError):
            client.run("mixed", {"x": [[1.0]]}, outputs=["second"])
        return time.monotonic() - started

    client.run("mixed", {"x": [[1.0]]}, outputs=["second"])
    pid = next(e["pid"] for e in client.describe("mixed")["workers"] if e["name"] == "second")
    before = first_stage_calls()
    os.kill(pid, signal.SIGSTOP)
    try:
        with ThreadPoolExecutor(7) as pool:
            waits = list(pool.map(wait_for_refusal, [0, 1, 1, 1, 1, 1, 2]))
    finally:
        os.kill(pid, signal.SIGCONT)
    assert min(waits) > DEADLINE - 0.2  # none is refused early for a stranger's deadline
    assert first_stage_calls() - before <= 2


def test_padding_never_shows(server, client, folder):
    words = ["[PAD]", "[UNK]", "the", "river", "runs", "past", "old", "green", "hills"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": len(words)}
    config = GPT2Config(**sizes, pad_token_id=0, initializer_range=0.3)
    model = GPT2ForSequenceClassification(config).eval().requires_grad_(False)
    parts = []
    for side in ("left", "right"):
        name = str(folder / side)
        saved = PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, pad_token="[PAD]", padding_side=side
        )
        saved.save_pretrained(name), model.save_pretrained(name)
        parts += [
            {
                "name": f"to_{side}",
                "type": "hf.Tokenizer",
                "args": {"name": name},
                "inputs": "text",
            },
            {"name": side, "type": "hf.Model", "args": {"name": name}},
        ]
    parts.append(
        {
            "name": "base",
            "type": "hf.Model",
            "args": {"name": name, "task": "base"},
            "inputs": "to_right",
        }
    )

    def ids(request):
        return torch.tensor([tokenizer.encode(request["text"][0]).ids])

    expected = {
        "left.logits": lambda request: model(ids(request)).logits,
        "right.logits": lambda request: model(ids(request)).logits,
        "base.last_hidden_state": lambda r: model.transformer(ids(r)).last_hidden_state,
        "to_right.input_ids": ids,
    }
    inputs = {"text": {"dtype": "string"}}
    server.create(
        {
            "name": "texts",
            "batching": BATCHING,
            "inputs": inputs,
            "modules": parts,
            "outputs": list(expected),
        }
    )
    alike = [{"text": [word]} for word in words[2:]]  # so no padding shows in the first batches
    unlike = [{"text": [" ".join(words[2:end])]} for end in range(3, 10)]
    for output, expect in expected.items():
        for requests in (alike, unlike):
            outcome = ask_until_decided(server, client, "texts", output, requests.copy, expect)
            assert outcome == "merged" if "logits" in output else "pads each text" in outcome


def test_statistics_have_tritons_fields_and_their_times_add_up(server):
    (model,) = server.http.get("/v2/models/mixed/stats").json()["model_stats"]
    phases = ["compute_input", "compute_infer", "compute_output"]
    times = model["inference_stats"]
    assert {*times} == {"success", "fail", "queue", "cache_hit", "cache_miss", *phases}
    parts = [times[name] for name in ("queue", *phases)]
    assert {each["count"] for each in parts} == {times["success"]["count"]}
    assert sum(each["ns"] for each in parts) == pytest.approx(times["success"]["ns"], abs=1000)
    assert all({*batch} == {"batch_size", *phases} for batch in model["batch_stats"])


def test_no_counter_falls_when_a_worker_or_the_pipeline_is_replaced(server, client):
    def counters():
        lines = [e.rpartition(" ") for e in server.http.get("/metrics").text.splitlines()]
        return {
            name: float(value) for name, _, value in lines if "_total{" in name and "relu" in name
        }

    spec = {"name": "relu", "inputs": {"x": {}}, "modules": [{"name": "y", "type": "ReLU"}]}
    (worker,) = client.create(spec)["workers"]
    for replace in (
        lambda: os.kill(worker["pid"], signal.SIGKILL),
        lambda: client.replace("relu", spec),
    ):
        for _ in range(3):
            client.run("relu", {"x": [1.0]})
        before = counters()
        replace()
        wait_until(lambda: client.ready() and client.describe("relu")["workers"] != [worker])
        after = counters()
        assert any("stage_calls" in name for name in before)
        assert all(after[name] >= value for name, value in before.items())
