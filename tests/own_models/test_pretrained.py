"""`device_map` on `hf.Model` and `hf.Generate`, and `hetero export`, beside transformers."""

import json
import logging.handlers

import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

import hetero
from hetero.cli.main import app
from hetero.errors import HeteroError, SpecError

transformers = pytest.importorskip("transformers")

WORDS = ["[UNK]", "[PAD]", *"abcdefghijklmnopqr"]
TEXTS = ["a b c d", "e f", "g h i", "j"]
DEVICE_MAP = {"model.layers": "cuda", "model.layers.1": "cpu", "model.embed_tokens": "cpu"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        num_hidden_layers=3,
        tie_word_embeddings=True,
        pad_token_id=1,
        **sizes,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    tokenizer.save_pretrained(folder)
    return folder


def spec_of(folder, kind, device_map, **args):
    model = {"name": "model", "type": kind, "args": {"name": str(folder), **args}}
    return {
        "name": "tuned",
        "fallback": "cpu",
        "inputs": {"text": {"dtype": "string"}, "label": {"classes": ["no", "yes"]}},
        "modules": [
            {
                "name": "tokens",
                "type": "hf.Tokenizer",
                "args": {"name": str(folder)},
                "inputs": "text",
            },
            model | {"device_map": device_map},
        ],
    }


@pytest.mark.parametrize("beams", [1, 2])
def test_it_generates_as_transformers_does(folder, beams):
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": beams}
    spec = spec_of(folder, "hf.Generate", DEVICE_MAP | {"lm_head": "cpu"}, **options)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        tokens = pipeline(text=TEXTS[:1])["model"]
        weights = pipeline.state_dict()
    assert (
        tokens.tolist() == plain.generate(torch.tensor([[2, 3, 4, 5]]), **options)[:, 4:].tolist()
    )
    assert_close(dict(weights), dict(plain.state_dict(prefix="model.model.")), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("device_map", "cause"),
    [
        ({"layers": "cuda"}, r"did you mean 'model\.layers'"),
        (DEVICE_MAP | {"lm_head": "cuda"}, "one tied weight"),
    ],
)
def test_planning_refuses(folder, device_map, cause):
    with pytest.raises(SpecError, match=cause):
        hetero.plan(spec_of(folder, "hf.Model", device_map))


@pytest.mark.filterwarnings("ignore:.*starts with random values")
def test_a_fine_tuned_model_is_exported_with_its_tokenizer_and_labels(
    folder, tmp_path, monkeypatch
):
    spec = spec_of(folder, "hf.Model", DEVICE_MAP, task="sequence-classification", num_labels=2)
    spec["modules"].append(
        {"name": "error", "type": "CrossEntropyLoss", "inputs": ["model.logits", "label"]}
    )
    spec |= {"outputs": "model.logits", "loss": "error", "optimizer": "Adam"}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    with hetero.Pipeline(spec, in_process=True) as pipeline, torch.no_grad():
        before = pipeline(text=TEXTS)["model.logits"]
        pipeline.train_step({"text": TEXTS, "label": [0, 1, 1, 0]}, micro_batches=2)
        pipeline.save_checkpoint(tmp_path / "run")
        after = pipeline(text=TEXTS)["model.logits"]

    def export(*flags):
        arguments = ["export", tmp_path / "spec.json", "--output", tmp_path / "out", *flags]
        CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    for flags, cause in [
        (["--checkpoint", tmp_path / "nowhere"], "holds no checkpoint"),
        (["--weights", folder / "model.safetensors"], "has a weight .* that the model lacks"),
        (["--checkpoint", tmp_path / "run", "--module", "modle"], "did you mean 'model'"),
    ]:
        with pytest.raises(HeteroError, match=cause):
            export(*flags)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["run", "spec.json"]
    logged = logging.handlers.BufferingHandler(1000)
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [logged])
    export("--checkpoint", tmp_path / "run")
    assert not any("MISSING" in record.getMessage() for record in logged.buffer)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert_close(model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits, after)
    assert not torch.allclose(before, after)
    assert model.config.id2label == {0: "no", 1: "yes"} and model.config.use_cache
    with pytest.raises(HeteroError, match="exists already"):
        export("--checkpoint", tmp_path / "run")
