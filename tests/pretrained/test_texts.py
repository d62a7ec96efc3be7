"""Where a text is cut, and that padding changes no answer, beside transformers on a text alone."""

import itertools
import json
import random
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

from hetero.cli.main import app
from hetero.errors import ModuleError, SpecError
from hetero.modules.hf import Tokenizer
from tests.pretrained.support import TEXTS, answer, hf, ids_of, running, save, spec_of, transformers

LONG = "a b " * 20 + "s"


@pytest.mark.parametrize("tokenizer", [{"model_max_length": 32}, {}], ids=["limit", "no limit"])
@pytest.mark.parametrize(
    ("kind", "most"), [("BertModel", 32), ("RobertaModel", 30), ("GPT2Model", 32)]
)
def test_a_text_is_read_whole_or_refused(tmp_path, kind, most, tokenizer):
    model = save(tmp_path, kind, tokenizer)
    with running(hf("tokens", "Tokenizer", tmp_path), hf("model", "Model", tmp_path)) as pipeline:
        found = pipeline(text=["a " * most])["model"]["last_hidden_state"]
        assert_close(found, model(ids_of("a " * most)).last_hidden_state)
        with pytest.raises(ModuleError, match="max_length"):
            pipeline(text=["b", "a " * (most + 1)])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("most", [7, 8])
def test_two_long_texts_are_cut_as_the_library_cuts_them_and_never_joined_whole(
    tmp_path, monkeypatch, side, most
):
    save(tmp_path, "BertModel", {"truncation_side": side})
    words = random.Random(0).choices("abcdefgh", k=500)
    lengths = list(itertools.product([2, 20, 33, 34, 300, 301], repeat=2))
    columns = [[" ".join(words[at : at + pair[at]]) for pair in lengths] for at in (0, 1)]
    module = Tokenizer(str(tmp_path), max_length=most)
    assert module.tokenizer.truncation_side == side
    expected = module.tokenizer(*columns, truncation=True, max_length=most, padding=True)
    joined, call = [], type(module.tokenizer).__call__

    def recording(tokenizer, *texts, **options):
        joined.extend(zip(*texts, strict=True) if len(texts) == 2 else ())
        return call(tokenizer, *texts, **options)

    monkeypatch.setattr(type(module.tokenizer), "__call__", recording)
    assert module(*columns)["input_ids"].tolist() == expected["input_ids"]
    assert max(min(len(text.split()) for text in pair) for pair in joined) <= 4 * most


def test_a_pair_that_is_too_long_together_is_refused(tmp_path):
    save(tmp_path, "BertModel", {"model_max_length": 32})
    with pytest.raises(ModuleError, match=r"pair of texts has more .* max_length"):
        answer(["a " * 20], hf("tokens", "Tokenizer", tmp_path, ["text", "text"]))


@pytest.mark.parametrize(
    ("files", "args", "kept"),
    [
        ({}, {"max_length": 5}, 5),
        ({"sentence_bert_config.json": {"max_seq_length": 8}}, {}, 8),
        ({"sentence_bert_config.json": {"max_seq_length": 8}}, {"max_length": 12}, 12),
        ({"modules.json": [], "sentence_roberta_config.json": {"max_seq_length": 9}}, {}, 9),
        ({"modules.json": [], "sentence_bert_config.json": {}}, {}, 32),
    ],
    ids=str,
)
def test_a_text_is_cut_where_the_spec_or_sentence_transformers_says(tmp_path, files, args, kept):
    save(tmp_path, "BertModel")
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    found = answer([LONG], hf("tokens", "Tokenizer", tmp_path, **args))["input_ids"]
    assert_close(found, ids_of(LONG)[:, :kept])


def test_sentence_transformers_may_ask_for_lower_case(tmp_path):
    save(tmp_path, "BertModel")
    (tmp_path / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    assert_close(answer(["A b"], hf("tokens", "Tokenizer", tmp_path))["input_ids"], ids_of("a b"))


def test_a_hub_model_is_cut_at_its_own_length_and_loaded_at_a_revision(pretrained):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    pretrained(transformers.AutoConfig, name)
    commit = Path(transformers.utils.cached_file(name, "config.json")).parent.name
    found = answer(["bread " * 400], hf("tokens", "Tokenizer", name, revision=commit))
    assert found["input_ids"].shape == (1, 256)


@pytest.mark.parametrize("texts", [[""], ["a b", ""]], ids=str)
def test_a_text_of_no_tokens_is_refused_in_any_batch(tmp_path, texts):
    save(tmp_path, "GPT2Model")
    with pytest.raises(ModuleError, match="has no tokens"):
        answer(texts, hf("tokens", "Tokenizer", tmp_path), hf("model", "Model", tmp_path))


@pytest.mark.parametrize("config", ["BertConfig", "ResNetConfig"])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, config):
    getattr(transformers, config)().save_pretrained(tmp_path)
    with pytest.raises(SpecError, match="has no tokenizer"):
        answer(TEXTS, hf("tokens", "Tokenizer", tmp_path))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("family", "padding"),
    [
        *[("GPT2", None), ("GPT2", 2), ("Llama", None), ("Llama", 1)],
        *[("Bert", 1), ("Roberta", 1), ("FNet", 1)],
    ],
)
def test_a_classifier_gives_each_text_its_answer_alone(tmp_path, family, padding, side):
    tokenizer = {"padding_side": side} | ({} if padding == 1 else {"pad_token": None})
    model = save(tmp_path, f"{family}ForSequenceClassification", tokenizer, pad_token_id=padding)
    texts = [*TEXTS, "a b <end>"]
    found = answer(texts, hf("tokens", "Tokenizer", tmp_path), hf("model", "Model", tmp_path))
    expected = torch.cat([model(ids_of(text)).logits for text in texts])
    assert_close(found["logits"], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["BertModel", "GPT2Model"])
def test_pooling_a_models_result_leaves_out_padding_or_asks_for_the_mask(tmp_path, kind, side):
    model = save(tmp_path, kind, {"padding_side": side})
    before = hf("tokens", "Tokenizer", tmp_path), hf("model", "Model", tmp_path)
    pool = {"name": "vector", "type": "hf.Pool"}
    expected = torch.cat([model(ids_of(text)).last_hidden_state.mean(1) for text in TEXTS])
    assert_close(answer(TEXTS, *before, pool), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(ModuleError, match="as a second input"):
        answer(TEXTS, *before, pool | {"inputs": "model.last_hidden_state"})


def test_a_token_classifier_labels_each_token_of_each_text(tmp_path):
    model = save(tmp_path, "BertForTokenClassification", num_labels=5)
    modules = [hf(kind.lower(), kind, tmp_path) for kind in ("Tokenizer", "Model", "Labels")]
    found = answer(TEXTS, *modules)
    for text, labels, scores in zip(TEXTS, found["label"], found["score"].unbind(), strict=True):
        best = model(ids_of(text)).logits[0].softmax(1).max(1)
        assert labels == [f"LABEL_{index}" for index in best.indices]
        assert_close(scores, best.values)


def test_labels_of_another_model_are_refused_with_both_counts(tmp_path):
    save(tmp_path, "BertForSequenceClassification")
    model = hf("model", "Model", tmp_path, num_labels=3)
    with pytest.warns(match="random"), pytest.raises(ModuleError, match=r"2 labels, .* have 3"):
        answer(TEXTS, hf("tokens", "Tokenizer", tmp_path), model, hf("best", "Labels", tmp_path))


def test_in_a_job_a_long_text_costs_only_its_own_row(tmp_path):
    model = save(tmp_path, "BertForSequenceClassification", {"model_max_length": 32})
    modules = hf("tokens", "Tokenizer", tmp_path), hf("model", "Model", tmp_path)
    (tmp_path / "spec.json").write_text(json.dumps(spec_of(*modules, outputs="model.logits")))
    (tmp_path / "texts.csv").write_text("\n".join(["text", *TEXTS[:2], LONG, *TEXTS[2:]]))
    flags = [f"--data={tmp_path / 'texts.csv'}", f"--output={tmp_path / 'out.jsonl'}"]
    command = ["run", str(tmp_path / "spec.json"), *flags, "--in-process", "--on-error=skip"]
    CliRunner().invoke(app, command, catch_exceptions=False)
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    found = torch.tensor([row["model.logits"] for row in rows if row.get("model.logits")])
    assert_close(found, torch.cat([model(ids_of(text)).logits for text in TEXTS]))
    assert "max_length" in next(tmp_path.glob("*errors*")).read_text()
