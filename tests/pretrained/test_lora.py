"""Adapters train as in peft, are all that is stored, and go back into peft."""

import json
import shutil
from datetime import date
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from typer.testing import CliRunner

import hetero
from hetero.cli.main import app
from hetero.errors import InputError, OtherModelError, SpecError
from hetero.modules.hf import Chat, Model
from hetero.modules.hf.model import empty_model
from hetero.modules.int8.layers import quantized
from hetero.pipeline import requests
from hetero.spec import load_spec
from tests.pretrained.support import (
    CHAT,
    MESSAGES,
    TEXTS,
    hf,
    running,
    save,
    spec_of,
    talk,
    transformers,
)

peft = pytest.importorskip("peft")

MOE = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
TALKS = [talk("a b", "c d e f g h"), talk("f", "g", "h i j k", "l m"), talk("n o p", "q")] * 2
TALKS[3:] = [talk("b", "a"), talk("c c c", "d e", "f"), talk("k", "l m n o")]
BATCH = {"messages": TALKS}
TRAINING = {
    "inputs": MESSAGES,
    "loss": "model.loss",
    "optimizer": {"type": "SGD", "args": {"lr": 1}},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save(folder, "GraniteMoeForCausalLM", CHAT, **MOE, num_hidden_layers=2)
    return folder


@pytest.fixture(scope="module")
def other_base(tmp_path_factory, base):
    """Only its weights differ."""
    folder = shutil.copytree(base, tmp_path_factory.mktemp("other") / base.name)
    model = load(base)
    model.model.norm.weight.data[3] += 1
    model.save_pretrained(folder)
    return folder


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def modules_of(base, fields=None, **args):
    args = args if "adapter" in args else {"lora": LORA} | args
    return hf("chat", "Chat", base), hf("model", "Model", base, **args) | (fields or {})


def in_peft(base, state, lora=LORA, **options):
    model = peft.get_peft_model(load(base, **options), peft.LoraConfig(**lora)).get_base_model()
    own = {name.removeprefix("model.model."): value for name, value in state.items()}
    assert own.keys() == {name for name, w in model.named_parameters() if w.requires_grad}
    model.load_state_dict(own, strict=False)
    return model


def check_step(pipeline, model, base, parts, tolerance=1e-4):
    loss = model(**Chat(str(base))(TALKS)).loss
    loss.backward()
    before, step = pipeline.state_dict(), pipeline.train_step(BATCH, parts)
    assert step["loss"] == pytest.approx(loss.item(), rel=tolerance)
    for name, after in pipeline.state_dict().items():
        expected = model.get_parameter(name.removeprefix("model.model.")).grad
        assert after.dtype is torch.float32 and expected.any()
        assert (before[name] - after - expected).norm() <= tolerance * expected.norm() + 1e-6
    return step


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return json.loads(result.stdout or "null")


def write_spec(folder, *modules, **fields):
    (folder / "spec.json").write_text(json.dumps(spec_of(*modules, **fields)))
    return folder / "spec.json"


def write_talks(path, rows):
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("fields", "args"),
    [
        ({}, {}),
        ({}, {"gradient_checkpointing": True}),
        ({"device_map": {"model.layers.1": "cpu"}}, {"gradient_checkpointing": True}),
        ({"device_map": {"*.experts": "cpu"}}, {}),
        ({"device_map": {"*.experts": "host"}}, {"gradient_checkpointing": True}),
        (
            {"device_map": {"*.experts": "host"}},
            {"lora": LORA | {"target_parameters": ["down_proj"]}},
        ),
        ({}, {"lora": LORA | {"use_dora": True, "modules_to_save": ["input_layernorm"]}}),
        ({}, {"lora": LORA | {"target_parameters": ["experts.down_proj"]}}),
    ],
)
def test_micro_batches_and_evaluation_give_what_peft_does(base, fields, args):
    with running(*modules_of(base, fields, **args), **TRAINING) as pipeline:
        model = in_peft(base, pipeline.state_dict(), args.get("lora", LORA))
        loss = pipeline.evaluate([TALKS[:1], TALKS[1:3], TALKS[3:]])["loss"]
        step = check_step(pipeline, model, base, 4)
    assert "note" not in step and loss == pytest.approx(step["loss"], rel=1e-5)


def test_replicas_share_a_batch_by_its_tokens(base):
    with running(*modules_of(base), **TRAINING, workers={"cpu": {"replicas": 2}}) as pipeline:
        assert "note" not in check_step(pipeline, in_peft(base, pipeline.state_dict()), base, 3)


def test_adapters_are_float32_over_bfloat16(base):
    with running(*modules_of(base), **TRAINING, dtype="bfloat16") as pipeline:
        model = in_peft(base, pipeline.state_dict(), dtype=torch.bfloat16)
        check_step(pipeline, model, base, 1, tolerance=0.05)


def test_under_autocast(base):
    with running(*modules_of(base), **TRAINING, autocast="bfloat16") as pipeline:
        model = in_peft(base, pipeline.state_dict())
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        check_step(pipeline, model, base, 1, tolerance=0.05)


def test_the_base_is_in_8_bits_and_the_adapters_are_not(base):
    modules = modules_of(base, {"quantize": "int8"})
    spec = load_spec(spec_of(*modules, inputs=MESSAGES))
    held = quantized(Model(str(base), lora=LORA), spec.modules[1], spec).model
    names = [name for name, weight in held.named_parameters() if weight.dtype is torch.int8]
    assert any("base_layer" in name for name in names) and "lora" not in str(names)
    with running(*modules, **TRAINING) as pipeline:
        model = in_peft(base, pipeline.state_dict())
        rounded = {key: value.clone() for key, value in held.state_dict().items()}
        model.load_state_dict({k: v for k, v in rounded.items() if "lora" not in k}, strict=False)
        assert "note" not in check_step(pipeline, model, base, 2, tolerance=1e-3)


def test_gradient_checkpointing_repeats_dropout_and_keeps_less(tmp_path):
    save(tmp_path, "GPT2LMHeadModel", CHAT)
    lora = {"lora_dropout": 0.3, "init_lora_weights": False, "fan_in_fan_out": True}
    results, kept = [], []
    for flag in False, True:
        args = {"lora": lora, "gradient_checkpointing": flag}
        with running(*modules_of(tmp_path, **args), **TRAINING) as pipeline:
            assert "note" not in pipeline.train_step(BATCH, 2)
            results.append(pipeline.state_dict())
        kept.append(saved := [])
        with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
            Model(str(tmp_path), **args).train()(Chat(str(tmp_path))(TALKS))
    assert_close(*results)
    assert len(kept[1]) < len(kept[0]) / 2


def test_a_balancing_loss_is_evaluated_exactly_and_keeps_a_batch_whole(tmp_path):
    sizes = MOE | {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    save(tmp_path, "MixtralForCausalLM", CHAT, **sizes)
    with running(*modules_of(tmp_path), **TRAINING) as pipeline:
        loss = pipeline.evaluate([[row] for row in TALKS])["loss"]
        step = check_step(pipeline, in_peft(tmp_path, pipeline.state_dict()), tmp_path, 3)
    assert loss == pytest.approx(step["loss"], rel=1e-5) and "balances its experts" in step["note"]


def next_tokens(logits, labels):
    return logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()


def test_torchs_own_loss_over_a_chats_labels_is_weighted_by_tokens(base):
    modules = [
        *modules_of(base),
        {"name": "pair", "function": f"{__name__}:next_tokens"},
        {"name": "error", "type": "CrossEntropyLoss", "inputs": ["pair.0", "pair.1"]},
    ]
    modules[2]["inputs"] = ["model.logits", "chat.labels"]
    with running(*modules, **TRAINING | {"loss": "error"}) as pipeline:
        assert "note" not in check_step(pipeline, in_peft(base, pipeline.state_dict()), base, 3)


def test_planning_sees_the_adapters_alone_as_trained(base):
    model = empty_model("hf.Model", {"name": str(base), "lora": LORA})
    trained = {name: w for name, w in model.named_parameters() if w.requires_grad}
    assert len(trained) == 8 and all("lora_" in name and trained[name].is_meta for name in trained)


def test_from_conversations_to_a_folder_for_peft_and_back(base, other_base, tmp_path):
    spec, run = write_spec(tmp_path, *modules_of(base), **TRAINING), tmp_path / "run"
    data = write_talks(tmp_path / "talks.jsonl", TALKS)
    command(
        "train", spec, "--data", data, "--validation", data, "--checkpoint", run, "--in-process"
    )
    for file in "weights", "best":
        model = in_peft(base, load_file(run / f"{file}.safetensors"))
    inputs, tuned, merged = Chat(str(base))(TALKS), tmp_path / "tuned", tmp_path / "merged"
    expected = model(**inputs)
    command("export", spec, "--checkpoint", run, "--output", tuned)
    command("export", spec, "--weights", run / "best.safetensors", "--output", merged, "--merge")
    for loaded in peft.AutoPeftModelForCausalLM.from_pretrained(tuned), load(merged):
        assert_close(loaded(**inputs).logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert Chat(str(merged))(TALKS)["labels"].equal(inputs["labels"])

    moved = shutil.copytree(base, tmp_path / "moved")
    with running(*modules_of(moved, adapter=str(tuned)), **TRAINING) as pipeline:
        check_step(pipeline, model, base, 1)
    generating = hf("new", "Generate", base, adapter=str(tuned), max_new_tokens=3, eos_token_id=1)
    with running(hf("chat", "Chat", base), generating, inputs=MESSAGES) as pipeline:
        prompt = Chat(str(base))([talk("a b")])["input_ids"]
        new = model.generate(prompt, max_new_tokens=3, eos_token_id=1)[:, prompt.shape[1] :]
        assert pipeline(messages=talk("a b"))["new"].equal(new)

    with pytest.raises(SpecError, match="trained on another base"):
        Model(str(other_base), adapter=str(tuned))
    spec = write_spec(tmp_path, *modules_of(other_base), **TRAINING)
    with pytest.raises(OtherModelError, match="adapters of another base"):
        command("export", spec, "--checkpoint", run, "--output", tmp_path / "wrong")
    with (
        running(*modules_of(other_base), **TRAINING) as pipeline,
        pytest.raises(OtherModelError, match="adapters of another base"),
    ):
        pipeline.load_weights(run / "best.safetensors")


def test_a_checkpoint_knows_when_its_bases_folder_has_other_weights(base, other_base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    with running(*modules_of(folder), **TRAINING) as pipeline:
        pipeline.save_checkpoint(tmp_path / "run")
        digest = pipeline.digest_of_weights()
    shutil.copy(other_base / "model.safetensors", folder)
    with running(*modules_of(folder, gradient_checkpointing=True), **TRAINING) as pipeline:
        assert pipeline.digest_of_weights() != digest
        with pytest.raises(OtherModelError, match=": the pretrained weights under the adapters"):
            pipeline.load_checkpoint(tmp_path / "run")


def test_adapters_of_version_1_still_know_their_base(tmp_path):
    """The folder's record of its base is all that tells, since the base's name is another."""
    sample = Path(__file__).parent / "adapter_version_1"
    base, tuned = shutil.copytree(sample / "base", tmp_path / "renamed"), sample / "tuned"
    model = hf("model", "Model", base, {"input_ids": "ids"}, adapter=str(tuned))
    with running(model, inputs={"ids": {"dtype": "int64"}}) as pipeline:
        exported = pipeline.state_dict()
        pipeline.load_weights(sample / "best.safetensors")
        assert_close(pipeline.state_dict(), exported)


def test_pefts_own_folder_is_checked(base, other_base, tmp_path):
    model = peft.get_peft_model(load(base), peft.LoraConfig(**LORA))
    model.save_pretrained(tmp_path)
    inputs, file = Chat(str(base))(TALKS), tmp_path / "adapter_config.json"
    config = json.loads(file.read_text())
    assert_close(Model(str(base), adapter=str(tmp_path))(inputs)["logits"], model(**inputs).logits)
    faults = {
        "trained on another base": {"base_model_name_or_path": str(other_base)},
        "trained on another base, 'some/model'": {"base_model_name_or_path": "some/model"},
        "size mismatch": {"r": 3},
        "has no place for": {"target_modules": ["q_proj"]},
        "it lacks": {"target_modules": ["q_proj", "k_proj", "v_proj"]},
        "uses megatron_config": {"megatron_config": {"a": 1}},
        "is not LoRA": {"peft_type": "IA3"},
    }
    for fault, change in faults.items():
        file.write_text(json.dumps(config | change))
        with pytest.raises(SpecError, match=fault):
            Model(str(base), adapter=str(tmp_path))
    file.write_text(json.dumps(config))
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(SpecError, match="save it as safetensors"):
        Model(str(base), adapter=str(tmp_path))


@pytest.mark.filterwarnings("ignore:.*starts with random values")
def test_a_new_head_is_trained_and_exported_with_the_adapters(tmp_path):
    base, tuned = tmp_path / "base", str(tmp_path / "tuned")
    save(base, "BertModel")
    head = {"task": "sequence-classification", "num_labels": 3}
    modules = [hf("tokens", "Tokenizer", base, "text"), hf("model", "Model", base, lora={}, **head)]
    modules.append({"name": "error", "type": "CrossEntropyLoss", "inputs": ["model.logits", "y"]})
    inputs = {"text": {"dtype": "string"}, "y": {"dtype": "int64"}}
    fields = TRAINING | {"inputs": inputs, "loss": "error", "outputs": "model.logits"}
    with running(*modules, **fields) as pipeline:
        before = pipeline.state_dict()["model.model.classifier.modules_to_save.default.weight"]
        pipeline.train_step({"text": TEXTS, "y": [0, 1, 2, 0, 1]})
        assert not any(map(before.equal, pipeline.state_dict().values()))
        pipeline.save_checkpoint(tmp_path / "run")
        expected = pipeline.submit({"text": TEXTS}).result()
    spec = write_spec(tmp_path, *modules, **fields)
    command("export", spec, "--checkpoint", tmp_path / "run", "--output", tuned)
    model = hf("model", "Model", base, adapter=tuned, **head)
    with running(modules[0], model, outputs="model.logits", seed=1) as pipeline:
        assert_close(pipeline.submit({"text": TEXTS}).result(), expected)


@pytest.mark.parametrize(
    ("args", "fault"),
    [
        ({"lora": {"lora_alfa": 1}}, "did you mean 'lora_alpha'"),
        ({"lora": {"megatron_core": "os"}}, "takes no 'megatron_core'"),
        ({"lora": {"r": 10**9}}, "from 1 to 4,096"),
        ({"lora": {"init_lora_weights": "eva"}}, "use one of"),
        ({"lora": True}, "give a map"),
        ({"lora": {}, "adapter": "x"}, "give one of them"),
        ({"lora": {}, "submodule": "model"}, "need the whole model"),
    ],
)
def test_wrong_arguments_are_refused_by_the_plan(base, args, fault):
    with pytest.raises(SpecError, match=fault):
        hetero.plan(spec_of(*modules_of(base, **args), **TRAINING))


@pytest.mark.parametrize(
    ("targets", "fault"),
    [(["query"], "may name q_proj, k_proj"), (["q_proj", "vproj"], "did you mean 'v_proj'")],
)
def test_a_layer_that_the_model_lacks_is_refused(base, targets, fault):
    with pytest.raises(SpecError, match=fault):
        Model(str(base), lora={"target_modules": targets})


@pytest.mark.parametrize(
    ("modules", "weights", "fault"),
    [
        (["q_proj", "v_prj"], ["experts.down_proj"], "no layer 'v_prj' .*'v_proj'"),
        (["q_proj"], ["gate_up_proj", "experts.dwn_proj"], "no weight .*'experts.down_proj'"),
    ],
)
def test_a_misspelt_name_is_refused_beside_adapted_experts(base, modules, weights, fault):
    with pytest.raises(SpecError, match=fault):
        Model(str(base), lora={"target_modules": modules, "target_parameters": weights})


@pytest.mark.parametrize("start", ["orthogonal", "pissa", "olora"])
def test_a_start_that_needs_linear_layers_is_refused_for_experts(base, start):
    with pytest.raises(SpecError, match=f"{start} needs Linear layers.* q_proj, .*o_proj, lm_head"):
        Model(
            str(base), lora=LORA | {"target_parameters": ["down_proj"], "init_lora_weights": start}
        )


@pytest.mark.parametrize("flag", ["--data", "--validation"])
@pytest.mark.parametrize(
    ("row", "fault"), [(talk("a"), "has nothing to learn"), (talk("a", "b " * 40), "has 47 tokens")]
)
def test_a_bad_conversation_names_its_line_before_training(base, tmp_path, flag, row, fault):
    spec = write_spec(tmp_path, *modules_of(base), **TRAINING)
    good, bad = (write_talks(tmp_path / f"{n}.jsonl", TALKS + [row] * n) for n in (0, 1))
    files = [part for pair in ({"--data": good} | {flag: bad}).items() for part in pair]
    with pytest.raises(InputError, match=rf"1\.jsonl, line 7: the conversation {fault}"):
        command("train", spec, *files, "--checkpoint", tmp_path / "run", "--in-process")


def test_a_step_is_replayed_with_the_date_that_it_had(tmp_path, monkeypatch):
    class Sunday(date):
        today = classmethod(lambda kind: kind(2001, 9, 9))

    dated = "{{ 'a' if strftime_now('%Y') == '2001' else 'b' }} " + CHAT["chat_template"]
    save(tmp_path, "LlamaForCausalLM", {"chat_template": dated})
    with running(*modules_of(tmp_path), **TRAINING) as pipeline:
        today = pipeline.evaluate([BATCH])["loss"]
        with monkeypatch.context() as patch:
            patch.setattr(requests, "date", Sunday)
            assert pipeline.train_step(BATCH, 2)["loss"] != pytest.approx(today)
        trained = pipeline.state_dict()
        pipeline.driver.supervisor.exclusively(pipeline.driver.supervisor.undo)
        assert_close(pipeline.state_dict(), trained, atol=0, rtol=0)
