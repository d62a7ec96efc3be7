"""An exported classifier gives the trained one's scores, in transformers' own pipeline."""

import json
import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from typer.testing import CliRunner

from hetero.cli.main import app
from hetero.errors import OtherModelError, SpecError
from tests.jobs.conftest import bucket, endpoint  # noqa: F401
from tests.pretrained.support import TEXTS, answer, hf, running, save, spec_of, transformers

pytestmark = pytest.mark.filterwarnings("ignore:.*starts with random values")

ONE, MANY, NUMBER = torch.tensor([0, 1, 2, 0, 1]), torch.eye(5)[:, :3], torch.arange(5.0)[:, None]
SCORES = {"softmax": lambda x: x.softmax(1), "sigmoid": torch.sigmoid, "none": torch.clone}


class OwnLoss(nn.Module):
    def forward(self, logits, target):
        return nn.functional.binary_cross_entropy_with_logits(logits, target)


def export_run(folder):
    flags = [f"--checkpoint={folder / 'run'}", f"--output={folder / 'tuned'}"]
    CliRunner().invoke(app, ["export", str(folder / "spec.json"), *flags], catch_exceptions=False)


def export(folder, base, loss, target, **args):
    """Gives the trained model's logits."""
    save(folder / "base", base, **({"pad_token_id": None} if "GPT2" in base else {}))
    inputs = {key: f"tokens.{key}" for key in ("input_ids", "attention_mask")}
    inputs |= {} if loss else {"labels": "y"}
    args |= {"task": "sequence-classification", "num_labels": 1 if target is NUMBER else 3}
    modules = [
        hf("tokens", "Tokenizer", folder / "base", "text"),
        hf("model", "Model", folder / "base", inputs, **args),
        *([{"name": "error", "type": loss, "inputs": ["model.logits", "y"]}] if loss else []),
    ]
    fields = {
        "inputs": {"text": {"dtype": "string"}, "y": {"dtype": str(target.dtype).split(".")[1]}},
        "outputs": "model.logits",
        "loss": "error" if loss else "model.loss",
        "optimizer": "Adam",
    }
    (folder / "spec.json").write_text(json.dumps(spec_of(*modules, **fields)))
    with running(*modules, **fields) as pipeline, torch.no_grad():
        pipeline.train_step({"text": TEXTS, "y": target})
        pipeline.save_checkpoint(folder / "run")
        logits = pipeline(text=TEXTS, y=target)["model.logits"]
    export_run(folder)
    return logits


@pytest.mark.parametrize(
    ("base", "loss", "target", "args", "score"),
    [
        ("BertModel", None, ONE, {}, "softmax"),
        ("BertModel", None, MANY, {}, "sigmoid"),
        ("BertModel", None, NUMBER, {}, "none"),
        ("BertModel", "BCEWithLogitsLoss", MANY, {}, "sigmoid"),
        ("BertModel", "BCEWithLogitsLoss", NUMBER, {}, "sigmoid"),
        ("BertModel", "MSELoss", MANY, {}, "none"),
        ("GPT2LMHeadModel", "CrossEntropyLoss", ONE, {}, "softmax"),
        ("BertModel", f"{__name__}:OwnLoss", MANY, {"problem_type": "regression"}, "none"),
    ],
)
def test_the_scores_are_those_that_were_trained(tmp_path, base, loss, target, args, score):
    expected = SCORES[score](export(tmp_path, base, loss, target, **args)).amax(1)
    tuned = str(tmp_path / "tuned")
    modules = [hf(kind.lower(), kind, tuned) for kind in ("Tokenizer", "Model", "Labels")]
    assert_close(answer(TEXTS, *modules)["score"], expected, atol=1e-4, rtol=1e-4)
    results = transformers.pipeline("text-classification", tuned)(TEXTS, batch_size=3)
    assert_close(torch.tensor([row["score"] for row in results]), expected, atol=1e-4, rtol=1e-4)


def test_a_loss_that_does_not_show_the_problem_type_is_refused(tmp_path):
    with pytest.raises(SpecError, match=r"args\.problem_type"):
        export(tmp_path, "BertModel", f"{__name__}:OwnLoss", MANY)
    assert not (tmp_path / "tuned").exists()


def test_a_head_that_was_trained_again_has_its_new_classes_and_its_texts_length(tmp_path):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    save(base, "BertForSequenceClassification", id2label={0: "sad", 1: "glad"})
    (base / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    modules = [hf("tokens", "Tokenizer", base, "text", max_length=4), hf("model", "Model", base)]
    modules.append({"name": "error", "type": "CrossEntropyLoss", "inputs": ["model.logits", "y"]})
    inputs = {"text": {"dtype": "string"}, "y": {"classes": ["ham", "spam"]}}
    fields = {"inputs": inputs, "loss": "error", "optimizer": "Adam"}
    with running(*modules, **fields) as pipeline:
        pipeline.save_checkpoint(tmp_path / "run")
    (tmp_path / "spec.json").write_text(json.dumps(spec_of(*modules, **fields)))
    export_run(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tuned).id2label == {0: "ham", 1: "spam"}
    assert answer(TEXTS, hf("tokens", "Tokenizer", tuned))["input_ids"].shape == (5, 4)
    shutil.rmtree(tuned)
    inputs["y"]["classes"].reverse()
    (tmp_path / "spec.json").write_text(json.dumps(spec_of(*modules, **fields)))
    with pytest.raises(OtherModelError, match="input 'y' changed"):
        export_run(tmp_path)


def test_adapters_are_not_exported_at_another_scale(tmp_path):
    export(tmp_path, "BertModel", None, ONE, lora={"r": 2, "lora_alpha": 4})
    shutil.rmtree(tmp_path / "tuned")
    spec = tmp_path / "spec.json"
    spec.write_text(spec.read_text().replace('"lora_alpha": 4', '"lora_alpha": 64'))
    with pytest.raises(OtherModelError, match="module 'model' changed"):
        export_run(tmp_path)


@pytest.mark.parametrize("classes", [["ham", "spam"], ["low", "middle", "high"]])
def test_labels_are_the_classes_that_a_new_head_is_trained_for(tmp_path, classes):
    save(tmp_path, "BertModel")
    head = {"task": "sequence-classification", "num_labels": len(classes)}
    modules = [
        hf("tokens", "Tokenizer", tmp_path, "text"),
        hf("model", "Model", tmp_path, **head),
        hf("best", "Labels", tmp_path),
        {"name": "error", "type": "CrossEntropyLoss", "inputs": ["model.logits", "y"]},
    ]
    inputs = {"text": {"dtype": "string"}, "y": {"classes": classes}}
    fields = {"inputs": inputs, "outputs": ["best.label", "model.logits"], "loss": "error"}
    with running(*modules, **fields) as pipeline:
        found = pipeline.submit({"text": TEXTS}).result()
    assert found["best.label"] == [classes[at] for at in found["model.logits"].argmax(1)]


def test_a_checkpoint_in_a_store_gives_the_same_model(tmp_path, bucket):  # noqa: F811
    export(tmp_path, "BertModel", None, ONE)
    for path in (tmp_path / "run").iterdir():
        bucket.upload_file(path, "bucket", f"run/{path.name}")
    flags = ["--checkpoint=s3://bucket/run", f"--output={tmp_path / 'fetched'}"]
    CliRunner().invoke(app, ["export", str(tmp_path / "spec.json"), *flags], catch_exceptions=False)
    fetched, local = (tmp_path / name / "model.safetensors" for name in ("fetched", "tuned"))
    assert fetched.read_bytes() == local.read_bytes()
