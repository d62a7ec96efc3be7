"""`hf.Generate` and `hf.Pool` on batches, beside transformers on each row alone."""

import pytest
import torch
from torch.testing import assert_close

from hetero.errors import SpecError
from hetero.modules.hf import Generate, Pool, Tokenizer

transformers = pytest.importorskip("transformers")

GPT = "distilbert/distilgpt2"
TEXTS = ["The river runs", "When it was late, and all the others had gone home, she", "No"]


@pytest.fixture(scope="module")
def tokenizer(pretrained):
    pretrained(transformers.AutoConfig, GPT)
    return Tokenizer(GPT)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 6},
        {"max_new_tokens": 5, "num_beams": 2},
        {"max_new_tokens": 6, "repetition_penalty": 1.8},
        {"max_length": 16},
    ],
    ids=str,
)
def test_each_prompt_gets_what_transformers_gives_it_alone(tokenizer, options):
    module = Generate(GPT, **options)
    for text, found in zip(TEXTS, module(tokenizer(TEXTS)).tolist(), strict=True):
        prompt = tokenizer([text])
        expected = module.model.generate(**prompt, **options)[0, prompt["input_ids"].shape[1] :]
        assert found[: len(expected)] == expected.tolist()
        assert set(found[len(expected) :]) <= {50256}


@pytest.mark.parametrize("options", [{}, {"do_sample": True}], ids=str)
def test_an_empty_or_sampled_prompt_does_not_depend_on_its_batch(tokenizer, options):
    module, texts = Generate(GPT, max_new_tokens=5, **options), ["", *TEXTS]
    assert_close(module(tokenizer(texts)), torch.cat([module(tokenizer([e])) for e in texts]))


@pytest.mark.parametrize("options", [{"custom_generate": "x"}, {"num_beams": 10**6}], ids=str)
def test_only_listed_keywords_within_their_limits_are_taken(options):
    with pytest.raises(SpecError, match=next(iter(options))):
        Generate(GPT, **options)


@pytest.mark.parametrize(
    ("mode", "alone"),
    [
        ("mean", lambda x: x.mean(0)),
        ("max", lambda x: x.amax(0)),
        ("cls", lambda x: x[0]),
        ("last", lambda x: x[-1]),
    ],
)
def test_pooling_leaves_out_padding_on_either_side(mode, alone):
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1]])
    hidden = torch.randn(3, 4, 5).masked_fill(mask[..., None] == 0, torch.nan)
    expected = torch.stack([alone(row[kept == 1]) for row, kept in zip(hidden, mask, strict=True)])
    assert_close(Pool(mode)(hidden, mask), expected)
    assert_close(Pool(mode, normalize=True)(hidden, mask), expected / expected.norm(dim=1)[:, None])
