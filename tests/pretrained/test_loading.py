"""Revisions, and checkpoints or specs whose answers would not be the model's."""

import json

import pytest
import torch
from torch.testing import assert_close

from hetero.errors import ModuleError, SpecError
from tests.pretrained.support import TEXTS, answer, clip, hf, ids_of, running, save, transformers

OLD, NEW = "a" * 40, "b" * 40
IDS = {"ids": {"dtype": "int64"}}


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """The hub's cache of the model `maker/model`, whose main branch is an empty commit."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--maker--model"
    (repository / "snapshots" / NEW).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(NEW)
    (repository / "refs/v1").write_text(OLD)
    return repository / "snapshots"


@pytest.mark.parametrize("revision", [OLD, "v1"])
def test_every_type_loads_its_revision(snapshots, revision):
    def chain(*kinds):
        return [hf(kind.lower(), kind, "maker/model", revision=revision) for kind in kinds]

    model = save(snapshots / OLD, "BertForSequenceClassification")
    found = answer(TEXTS[:1], *chain("Tokenizer", "Model", "Labels"))["score"]
    assert_close(found, model(ids_of(TEXTS[0])).logits.softmax(1).amax(1))

    model = save(snapshots / OLD, "GPT2LMHeadModel")
    modules = chain("Tokenizer", "Generate", "Decode")
    modules[1] |= {"device_map": {"transformer.h": "cuda"}}
    made = model.generate(ids_of("h"), max_new_tokens=20)[0, 1:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(snapshots / OLD)
    expected = tokenizer.decode(made, skip_special_tokens=True)
    assert answer(["h"], *modules, fallback="cpu") == [expected]

    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(snapshots / OLD)
    samples, file = clip(0.1)
    found = answer([file], *chain("Processor"), inputs={"text": {"dtype": "bytes"}})
    assert_close(found["input_values"][0], torch.from_numpy(samples))


@pytest.mark.parametrize(
    ("revision", "words"), [("../../x", "give a branch"), (1.0, "as text"), ("v1", "is a folder")]
)
def test_a_bad_revision_is_refused(tmp_path, revision, words):
    with pytest.raises(SpecError, match=words):
        answer(TEXTS, hf("tokens", "Tokenizer", tmp_path, revision=revision))


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"attention_bias": False}], ids=str)
def test_a_config_that_leaves_out_saved_weights_is_refused(tmp_path, change):
    save(tmp_path, "LlamaForCausalLM", num_hidden_layers=2, attention_bias=True)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(SpecError, match=r"leaves out 'model\.layers\."):
        answer(TEXTS, hf("tokens", "Tokenizer", tmp_path), hf("model", "Model", tmp_path))


def test_a_random_head_or_pooler_gives_no_answers_unless_it_was_asked_for(tmp_path):
    model = save(tmp_path, "BertForMaskedLM")
    tokens, base = hf("tokens", "Tokenizer", tmp_path), hf("model", "Model", tmp_path, task="base")
    with pytest.raises(SpecError, match=r"lacks 'classifier\.weight' .* random"):
        answer(TEXTS, tokens, hf("model", "Model", tmp_path, task="sequence-classification"))
    with pytest.raises(SpecError, match=r"lacks 'pooler\.dense\.weight' .* random"):
        answer(TEXTS, tokens, base, outputs="model.pooler_output")
    expected = {"last_hidden_state": model.bert(ids_of("h")).last_hidden_state}
    assert_close(answer(["h"], tokens, base), expected)


@pytest.mark.parametrize("frozen", [(), ("table",), ("table", "head")], ids=str)
def test_submodules_with_a_tied_weight_answer_but_do_not_train_it_apart(tmp_path, frozen):
    model, ids = save(tmp_path, "LlamaForCausalLM", tie_word_embeddings=True), ids_of("a b")
    paths = {"table": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
    modules = [
        hf(name, "Model", tmp_path, submodule=path) | {"frozen": name in frozen}
        for name, path in paths.items()
    ]
    fields = {"inputs": IDS, "outputs": "head", "loss": "size", "optimizer": "Adam"}
    expected = model.lm_head(model.model.norm(model.model.embed_tokens(ids)))
    with running(*modules, {"name": "size", "type": "L1Cost"}, **fields) as pipeline:
        assert_close(pipeline(ids=ids)["head"], expected)
        if len(frozen) == 2:
            assert pipeline.train_step({"ids": ids})["loss"] == pytest.approx(
                expected.abs().sum().item()
            )
        else:
            with pytest.raises(ModuleError, match="tied to a weight of module 'table'"):
                pipeline.train_step({"ids": ids})
