"""Adapters behind a server: what a client may name, and what outlives a worker and the server."""

import os
import signal

import pytest
from torch.testing import assert_close

import hetero
from tests.pretrained.support import CHAT, MESSAGES, hf, running, save, spec_of, talk
from tests.server import Server

pytest.importorskip("peft")

TRAINING = {"inputs": MESSAGES, "loss": "model.loss", "optimizer": "AdamW"}
TALKS = [talk("a b", "c d e"), talk("f", "g")]
TALKS[0][0]["extra"] = {"$bytes": "not base64"}


@pytest.mark.parametrize(
    "args",
    [{"adapter": "/etc"}, {"adapter": "some/name"}, {"lora": {"target_modules": "(.*.*)*x"}}],
)
def test_a_client_names_no_adapter_outside_and_no_pattern(http, allowed_folder, args):
    modules = hf("chat", "Chat", allowed_folder), hf("model", "Model", allowed_folder, **args)
    reply = http.post("/v1/pipelines", json=spec_of(*modules, **TRAINING))
    assert reply.status_code == 403 and reply.json()["field"].endswith(next(iter(args)))


@pytest.mark.slow
def test_the_state_folder_holds_the_adapters_alone_and_brings_them_back(tmp_path):
    base, state = tmp_path / "base", tmp_path / "state"
    save(base, "LlamaForCausalLM", CHAT, intermediate_size=16384)
    modules = hf("chat", "Chat", base), hf("model", "Model", base, lora={"lora_dropout": 0.1})
    with running(*modules, **TRAINING) as pipeline:
        for _ in range(3):
            pipeline.train_step({"messages": TALKS}, 2)
        expected = pipeline.state_dict()
    with (
        Server("--state-dir", state, "--allow-folder", base) as server,
        hetero.Client(server.url, trust_env=False) as client,
    ):
        (worker,) = server.create(spec_of(*modules, **TRAINING, name="tuned"))["workers"]
        client.train("tuned", {"messages": TALKS}, micro_batches=2)
        os.kill(worker["pid"], signal.SIGKILL)
        client.train("tuned", {"messages": TALKS}, micro_batches=2)
        server.kill()
        server.start()
        assert client.train("tuned", {"messages": TALKS}, micro_batches=2)["step"] == 3
        assert_close(client.state_dict("tuned"), expected)
    stored = sum(file.stat().st_size for file in state.rglob("*.safetensors"))
    assert 0 < stored < (base / "model.safetensors").stat().st_size / 50
