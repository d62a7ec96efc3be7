"""`hetero init`: its specs give sentence-transformers' own numbers, or it refuses the model."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import hetero
from hetero.cli.main import app
from hetero.errors import SpecError
from hetero.runtime import resources
from hetero.spec import parse_spec
from tests.pretrained.support import save
from tests.standard.support import PROMPTS, TEXTS, layers, library, save_bert, save_embedder


def init(*arguments):
    result = CliRunner().invoke(app, ["init", *map(str, arguments)], catch_exceptions=False)
    return parse_spec(result.stdout.encode()), result


def computed(folder, *flags, **inputs):
    with hetero.Pipeline(init(folder, *flags)[0], in_process=True) as pipeline, torch.no_grad():
        return next(iter(pipeline(**inputs).values()))


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def assert_embeds_as_the_library(folder):
    expected = library.SentenceTransformer(str(folder)).encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(computed(folder, text=TEXTS), expected)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_a_prompt(tmp_path, include_prompt):
    pooling = layers.Pooling(16, layers.Pooling.POOLING_MODES[::-1], include_prompt)
    save_embedder(tmp_path, pooling, prompts=PROMPTS, default_prompt_name="document")
    assert_embeds_as_the_library(tmp_path)


def test_further_layers_and_a_truncated_vector(tmp_path):
    torch.manual_seed(1)
    norm = layers.LayerNorm(12)
    nn.init.normal_(norm.norm.weight)
    modules = [
        *(layers.Pooling(16, "cls"), layers.Normalize(), layers.Dense(16, 12), norm),
        layers.Dense(12, 8, False, nn.GELU(), use_residual=True),
        layers.Normalize(),
    ]
    save_embedder(tmp_path, *modules, truncate_dim=5)
    assert_embeds_as_the_library(tmp_path)


def test_older_files_with_lower_casing_and_a_length(tmp_path):
    save_embedder(tmp_path, layers.Pooling(16))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    edit(tmp_path / "1_Pooling/config.json", lambda _: {"word_embedding_dimension": 16, **flags})
    settings = {"max_seq_length": 9, "do_lower_case": True}
    edit(tmp_path / "sentence_bert_config.json", lambda _: settings)
    assert_embeds_as_the_library(tmp_path)


def test_a_plain_encoder_is_pooled_as_the_library_would(tmp_path):
    assert_embeds_as_the_library(save_bert(tmp_path, "BertForMaskedLM"))


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_a_generating_models_base_or_encoder(tmp_path, kind):
    side = "left" if kind.startswith("Llama") else "right"
    save(tmp_path / "base", kind, {"padding_side": side, "unk_token": "<unknown>"})
    modules = layers.Transformer(str(tmp_path / "base"), max_seq_length=9)
    pooling = layers.Pooling(16, ["lasttoken", "weightedmean"])
    model = library.SentenceTransformer(modules=[modules, pooling])
    model.save(str(tmp_path / "saved"), create_model_card=False)
    texts = [text for text in TEXTS if text]
    expected = model.encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(computed(tmp_path / "saved", text=texts), expected)


def test_an_adapter_is_loaded_with_its_model(tmp_path):
    peft = pytest.importorskip("peft")
    model = library.SentenceTransformer(save_embedder(tmp_path / "base", layers.Pooling(16)))
    config = peft.LoraConfig(target_modules=["value"], init_lora_weights=False)
    peft.get_peft_model(model[0].model, config).eval().save_pretrained(tmp_path / "adapter")
    found = computed(tmp_path / "base", "--adapter", tmp_path / "adapter", text=TEXTS)
    torch.testing.assert_close(found, model.encode(TEXTS, convert_to_tensor=True))


def test_a_model_that_would_not_fit_still_runs_without_a_gpu(tmp_path):
    save_embedder(tmp_path, layers.Pooling(16), layers.Dense(16, 4))
    expected = library.SentenceTransformer(str(tmp_path)).encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(
        computed(tmp_path, "--max-memory", "cuda=1KiB", text=TEXTS), expected
    )


@pytest.mark.parametrize("saved", ["plainly", "with an older activation", "by the library"])
def test_a_cross_encoders_scores(tmp_path, saved):
    older = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    options = older if saved == "with an older activation" else {}
    folder = save_bert(tmp_path, "BertForSequenceClassification", num_labels=1, **options)
    if saved == "by the library":
        options = {"activation_fn": nn.Tanh(), "prompts": PROMPTS, "default_prompt_name": "query"}
        model = library.CrossEncoder(folder, max_length=14, **options)
        model.save(folder := str(tmp_path / "again"), create_model_card=False)
    pairs = list(zip(TEXTS[::-1], TEXTS, strict=True))
    expected = library.CrossEncoder(folder).predict(pairs, convert_to_tensor=True)
    torch.testing.assert_close(computed(folder, query=TEXTS[::-1], document=TEXTS)[:, 0], expected)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", {"type": "custom_code.Mine"}, "module 'custom_code.Mine'"),
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "module 'LSTM'"),
        ("modules.json", {"path": "../elsewhere"}, "outside the model"),
        ("2_Dense/config.json", {"activation_function": "custom_code.f"}, "'custom_code.f'"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "Dense module"),
        ("2_Dense/model.safetensors", None, "'2_Dense' has no model.safetensors"),
        ("sentence_bert_config.json", {"tokenizer_args": {"a": 1}}, "tokenizer_args"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (
            "config.json",
            {"model_type": "mine", "auto_map": {"AutoConfig": "custom_code.C"}},
            "code",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, file, change, message):
    save_embedder(tmp_path, layers.Pooling(16), layers.Dense(16, 4))
    (tmp_path / "custom_code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    if change is None:
        (tmp_path / file).unlink()
    elif file == "modules.json":
        edit(tmp_path / file, lambda listed: [*listed[:-1], listed[-1] | change])
    else:
        edit(tmp_path / file, lambda fields: fields | change)
    with pytest.raises(SpecError, match=message):
        init(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_language_model_has_its_template_and_settings(tmp_path, monkeypatch):
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    model = save(tmp_path / "my.model", "LlamaForCausalLM", {"chat_template": template})
    settings = {"repetition_penalty": 1.5, "max_new_tokens": 5}
    edit(tmp_path / "my.model/generation_config.json", lambda fields: fields | settings)
    monkeypatch.chdir(tmp_path)
    spec, _ = init("my.model")
    assert (spec.name, spec.alias, spec.task) == ("my-model", "my.model", "chat")
    assert [module.type for module in spec.modules] == ["hf.Chat", "hf.Generate", "hf.Decode"]
    assert settings.items() < spec.modules[1].args.items()
    assert Path(spec.modules[1].args["name"]).is_absolute()
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained("my.model")
    made = model.generate(**tokenizer("a b", return_tensors="pt"), **settings)[0, 2:]
    found = computed("my.model", messages=[[{"role": "user", "content": "a b"}]])
    assert found == [tokenizer.decode(made, skip_special_tokens=True)]


@pytest.fixture
def with_gpus(monkeypatch):
    """Takes the free bytes of each GPU that planning is to find."""
    found = resources.find_resources(None, True, False)

    def pretend(*free):
        node = replace(found.nodes[0], gpus=len(free), free_gpus=len(free), gpu_memory=free)
        monkeypatch.setattr(resources, "find_resources", lambda *_: replace(found, nodes=(node,)))

    return pretend


def test_it_places_by_the_free_memory_and_says_if_there_is_no_gpu(tmp_path, with_gpus):
    save(tmp_path, "LlamaForCausalLM").bfloat16().save_pretrained(tmp_path)
    with_gpus()
    spec, result = init(tmp_path, "--compile", "--quantize", "int8")
    assert "no GPU" in result.stderr and "no GPU" in result.stdout.splitlines()[0]
    assert (spec.fallback, spec.dtype) == ("cpu", "float32")
    assert (spec.modules[1].compile, spec.modules[1].quantize) == (True, "int8")
    with_gpus(2**33)
    spec, result = init(tmp_path)
    assert (spec.fallback, spec.dtype, result.stderr) == (None, "bfloat16", "")
    assert (spec.modules[1].device, spec.modules[1].device_map) == ("cuda", None)
    spec, _ = init(tmp_path, "--max-memory", "cuda=1KiB", "--dtype", "float16")
    assert (spec.modules[1].device_map, spec.max_memory) == ("auto", {"cuda": 1024})
    assert spec.dtype == "float16"
    with_gpus(2**20)
    spec, _ = init(tmp_path)
    assert (spec.modules[1].device_map, spec.max_memory) == ("auto", None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init", "./absent"], "neither a folder nor a hub name"),
        (["init", "FOLDER", "--max-memory", "20GiB"], "as cuda=20GiB"),
        (["init", "FOLDER", "--max-memory", "cuda=much"], "not a size"),
        (["init", "FOLDER", "--dtype", "int8"], "dtype"),
        (["init", "FOLDER", "--quantize", "int3"], "quantize"),
        (["serve", "examples/digits.yaml", "--dtype", "bfloat16"], "--dtype is for a model"),
    ],
)
def test_wrong_flags(tmp_path, arguments, message):
    arguments = [save_bert(tmp_path) if word == "FOLDER" else word for word in arguments]
    with pytest.raises(SpecError, match=message):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
