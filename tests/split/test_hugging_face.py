"""Pretrained models, split, beside themselves in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import SpecError
from hetero.split.results.kept_tensors import is_unread
from tests.split.oracle import gradients

transformers = pytest.importorskip("transformers")

BERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT = "distilbert/distilgpt2"

DEVICE_MAP = {
    # Every weight is remote.
    "bert.distilbert.embeddings": "cpu",
    "bert.distilbert.transformer": "cuda",
    "bert.pre_classifier": "cuda",
    "bert.classifier": "cpu",
    # A ModuleList, over two workers, whose blocks update one cache; and a tie on one worker.
    "gpt.transformer.h": "cuda",
    "gpt.transformer.h.3": "cpu",
    "gpt.transformer.wte": "cpu",
    "gpt.lm_head": "cpu",
    "resnet.resnet.embedder": "cpu",
    "resnet.resnet.encoder": "cuda",
    # A whole model.
    "tiny": "cuda",
}


@pytest.fixture(scope="module")
def plain(pretrained):
    tiny = transformers.GPT2Config(
        n_layer=2, n_embd=16, n_head=2, resid_pdrop=0, attn_pdrop=0, embd_pdrop=0
    )
    return nn.ModuleDict(
        {
            "bert": pretrained(transformers.AutoModelForSequenceClassification, BERT),
            "gpt": pretrained(transformers.AutoModelForCausalLM, GPT),
            "resnet": pretrained(transformers.ResNetForImageClassification, "microsoft/resnet-50"),
            "tiny": transformers.GPT2LMHeadModel(tiny),
        }
    ).eval()


@pytest.fixture(scope="module")
def split(plain, ray_cluster):
    """The models share their two actors, as each actor takes seconds to import transformers."""
    models = hetero.distribute(copy.deepcopy(plain), DEVICE_MAP, fallback="cpu")
    yield models
    models.close()


@pytest.fixture(autouse=True)
def reset(split, plain):
    yield
    for models in (split, plain):
        models.eval().zero_grad()


@pytest.fixture(scope="module")
def sentences(pretrained):
    texts = ["A fine film.", "It was long, slow and rather sad."]
    return pretrained(transformers.AutoTokenizer, BERT)(texts, padding=True, return_tensors="pt")


@pytest.fixture(scope="module")
def prompt(pretrained):
    return pretrained(transformers.AutoTokenizer, GPT)("The river runs", return_tensors="pt")


def assert_same_logits_and_gradients(split, plain, tolerance=1e-4, **inputs):
    """A gradient's error is measured against its norm, as thread counts reorder long sums."""
    outputs = []
    for model in (split, plain):
        torch.manual_seed(0)
        outputs.append(model(**inputs))
        outputs[-1].loss.backward()
    assert_close(outputs[0].logits, outputs[1].logits, rtol=1e-4, atol=1e-4)
    found, expected = gradients(split), gradients(plain)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= tolerance * gradient.norm() + 1e-6, name


@pytest.mark.parametrize("training", [False, True])
def test_distilbert_gives_the_same_logits_and_gradients(split, plain, sentences, training):
    if training and torch.cuda.is_available():
        pytest.skip("a GPU draws other dropout masks than the CPU")
    models = split.bert.train(training), plain.bert.train(training)
    assert_same_logits_and_gradients(*models, **sentences, labels=torch.tensor([0, 1]))


def test_resnet_gives_the_same_logits_and_gradients(split, plain):
    pixels = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([3, 7])
    assert_same_logits_and_gradients(
        split.resnet, plain.resnet, 1e-3, pixel_values=pixels, labels=labels
    )


def test_tied_weights_get_the_sum_of_their_gradients(split, plain, prompt):
    assert split.gpt.lm_head.weight is split.gpt.transformer.wte.weight
    assert_same_logits_and_gradients(split.gpt, plain.gpt, **prompt, labels=prompt.input_ids)


def test_tied_weights_on_two_workers_are_refused(plain):
    with pytest.raises(SpecError, match=r"'transformer\.wte\.weight'.*'lm_head\.weight'"):
        hetero.distribute(plain.gpt, {"transformer.wte": "cpu", "lm_head": "cuda"}, "cpu")


@pytest.mark.parametrize("name", ["gpt", "tiny"])
@pytest.mark.parametrize(
    "options",
    [{"use_cache": True}, {"use_cache": False}, {"num_beams": 2}, {"do_sample": True}],
    ids=str,
)
def test_generation_gives_the_same_tokens(split, plain, prompt, name, options):
    tokens = []
    for model in (split[name], plain[name]):
        torch.manual_seed(0)
        tokens.append(model.generate(**prompt, max_new_tokens=8, **options).tolist())
    assert tokens[0] == tokens[1]


def test_a_cache_stays_on_its_workers_until_it_is_cropped(split, plain, prompt):
    logits, ids = [], prompt.input_ids
    for model in (split.gpt, plain.gpt):
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            for _ in range(3):
                model(ids, past_key_values=cache)
            assert all(is_unread(layer.keys) == (model is split.gpt) for layer in cache.layers)
            cache.crop(-4)
            logits.append(model(ids, past_key_values=cache).logits)
    assert_close(*logits, rtol=1e-4, atol=1e-3)


def test_device_and_dtype_are_known_with_every_weight_remote(split):
    assert (split.bert.device, split.bert.dtype) == (torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("name", ["bert", "gpt", "tiny", "resnet"])
def test_no_hidden_state_is_lost(split, plain, sentences, prompt, name):
    pixels = {"pixel_values": torch.ones(1, 3, 32, 32)}
    inputs = {"bert": sentences, "resnet": pixels}.get(name, prompt)
    found, expected = (
        models[name](**inputs, output_hidden_states=True).hidden_states for models in (split, plain)
    )
    assert len(found) > 2
    assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", ["bert", "tiny"])
def test_a_change_of_config_crosses_and_no_attention_map_is_lost(split, plain, sentences, name):
    maps = []
    for model in (split[name], plain[name]):
        model.set_attn_implementation("eager")
        maps.append(model(**sentences, output_attentions=True).attentions)
        model.set_attn_implementation("sdpa")
    assert len(maps[0]) == model.config.num_hidden_layers
    assert_close(*maps, rtol=1e-4, atol=1e-4)


def test_gradient_checkpointing_can_be_turned_on_after_the_split(split, plain, prompt):
    for model in (split.tiny, plain.tiny):
        model.train().gradient_checkpointing_enable()
    assert_same_logits_and_gradients(split.tiny, plain.tiny, **prompt, labels=prompt.input_ids)


@pytest.mark.parametrize("name", ["gpt", "tiny"])
def test_save_pretrained_is_whole(split, plain, name, tmp_path):
    split[name].save_pretrained(tmp_path)
    loaded, report = type(plain[name]).from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_close(loaded.state_dict(), plain[name].state_dict(), rtol=0, atol=0)
