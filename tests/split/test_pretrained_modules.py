"""`hf.Tokenizer`, `hf.Model` and the sentiment example."""

import csv
import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

import hetero
from hetero.cli.main import app
from hetero.errors import ModuleError, SpecError
from hetero.modules.hf import Model, Tokenizer

transformers = pytest.importorskip("transformers")

BERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EXAMPLES = Path(__file__).parents[2] / "examples"
IDS = torch.tensor([[1, 5, 9]])


@pytest.mark.long
def test_the_sentiment_example_gives_the_models_own_probabilities(pretrained, ray_cluster):
    model = pretrained(transformers.AutoModelForSequenceClassification, BERT)
    tokenizer = pretrained(transformers.AutoTokenizer, BERT)
    spec, data = EXAMPLES / "sentiment.yaml", EXAMPLES / "sentiment.csv"
    texts = [row["text"] for row in csv.DictReader(data.read_text().splitlines())]
    expected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.softmax(-1)

    result = CliRunner().invoke(app, ["run", str(spec), "--data", str(data)])
    found = torch.tensor(json.loads(result.stdout)["outputs"]["probabilities"])
    assert_close(found, expected)
    assert found.argmax(-1).tolist() == [1, 0, 1, 0, 1, 0]
    placed = {worker.declared_device: worker.modules[0] for worker in hetero.plan(spec).workers}
    assert placed == {"cpu": "tokens", "cuda": "classifier"}


def test_the_tokenizer_pads_cuts_and_gives_a_plain_dict(pretrained):
    pretrained(transformers.AutoTokenizer, "distilbert/distilgpt2")
    tokenizer = Tokenizer("distilbert/distilgpt2", max_length=3)
    tokens = tokenizer(["One", "One two three four five"])
    assert type(tokens) is dict
    assert tokens["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]]
    for wrong in ([], IDS, "text"):
        with pytest.raises(ModuleError, match="list of at least one text"):
            tokenizer(wrong)


@pytest.fixture
def saved(tmp_path):
    """A small model, which is also in the folder `tmp_path`."""
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=8, n_heads=2, hidden_dim=8, n_layers=2
    )
    model = transformers.DistilBertForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path)
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_model_is_the_saved_class_or_that_of_a_task(saved, tmp_path):
    result = Model(str(tmp_path))({"input_ids": IDS})
    assert type(result) is dict
    assert_close(result["logits"], saved(IDS).logits)
    base = Model(str(tmp_path), task="base")(input_ids=IDS)
    assert_close(base["last_hidden_state"], saved.distilbert(IDS).last_hidden_state)
    assert Model(str(tmp_path), num_labels=5)(IDS)["logits"].shape == (1, 5)


def test_submodules_chain_up_to_the_whole(saved, tmp_path):
    hidden = Model(str(tmp_path), submodule="distilbert.embeddings")(IDS)
    hidden = Model(str(tmp_path), submodule="distilbert.transformer.layer")(hidden)
    assert_close(hidden, saved.distilbert(IDS).last_hidden_state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"submodule": "clasifier"}, "no submodule 'clasifier'; did you mean 'classifier'"),
        ({"task": "masked_lm"}, "did you mean 'masked-lm'"),
        ({"num_labels": 0}, "num_labels is 0"),
    ],
)
def test_wrong_options_are_named(saved, tmp_path, options, message):
    with pytest.raises(SpecError, match=message):
        Model(str(tmp_path), **options)


@pytest.mark.parametrize("option", ["trust_remote_code", "cache_dir", "use_safetensors"])
def test_no_option_of_from_pretrained_can_be_given(option):
    module = {"name": "model", "type": "hf.Model", "args": {"name": BERT, option: "x"}}
    with pytest.raises(SpecError, match=f"no argument '{option}'"):
        hetero.plan({"name": "p", "inputs": {"x": {"dtype": "int64"}}, "modules": [module]})


def test_pickled_weights_are_not_read(saved, tmp_path):
    (tmp_path / "model.safetensors").unlink()
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save(saved.state_dict(), tmp_path / name)
    with pytest.raises(OSError, match="safetensors"):
        Model(str(tmp_path))
    edit_config(tmp_path, transformers_weights="adapter_model.bin")
    with pytest.raises(SpecError, match="save the model as safetensors"):
        Model(str(tmp_path))


def test_code_that_comes_with_a_model_is_not_run(saved, tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(marker)!r}, 'w').close()\n")
    edit_config(tmp_path, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(ValueError, match="custom code"):
        Model(str(tmp_path))
    assert not marker.exists()
