"""Compiled pretrained models answer as uncompiled ones do, on texts of any length."""

import pytest
import torch
from torch.testing import assert_close

from hetero.pipeline.running.warm_up import warm_up
from tests.pipeline.compiled import graphs
from tests.pretrained.support import WORDS, answer, hf, running, save

__all__ = ["graphs"]

LENGTHS = [2, 2], [9], [3, 30, 7, 2], [2], [5] * 5


def texts_of(lengths):
    return [" ".join(WORDS[4 + (row + at) % 5] for at in range(n)) for row, n in enumerate(lengths)]


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "bfloat16"},
        {"autocast": "bfloat16", "quantize": "int8"},
        {"device_map": {"encoder.layer.0": "cuda"}},
    ],
    ids="+".join,
)
def test_new_texts_do_not_compile_again(tmp_path, graphs, fields):
    save(tmp_path, "BertModel", max_position_embeddings=64)
    tokens, model = hf("tokens", "Tokenizer", tmp_path), hf("model", "Model", tmp_path) | fields
    pool = {"name": "pool", "type": "hf.Pool"}
    with (
        running(tokens, model | {"compile": True}, pool, fallback="cpu") as fast,
        running(tokens, model, pool, fallback="cpu") as plain,
        torch.no_grad(),
    ):
        warm_up(fast.driver, fast.requests)
        count = len(graphs)
        assert count == 2 or (count and "device_map" in fields)
        for texts in map(texts_of, LENGTHS):
            assert_close(fast(text=texts), plain(text=texts), atol=1e-2, rtol=1e-2)
        assert len(graphs) == count


def test_generating(tmp_path, graphs):
    save(tmp_path, "LlamaForCausalLM")
    tokens, model = hf("tokens", "Tokenizer", tmp_path), hf("new", "Generate", tmp_path)
    model["args"]["max_new_tokens"] = 6
    texts = texts_of([3, 5])
    assert_close(answer(texts, tokens, model | {"compile": True}), answer(texts, tokens, model))
    assert 0 < len(graphs) <= 3


def test_checkpointed_layers_are_compiled_once_and_give_the_same_gradients(tmp_path, graphs):
    save(tmp_path, "LlamaForCausalLM")
    model = hf("model", "Model", tmp_path) | {"inputs": {"input_ids": "ids", "labels": "ids"}}
    model["args"]["gradient_checkpointing"] = True
    fields = {"inputs": {"ids": {"dtype": "int64"}}, "outputs": ["model.loss"]}
    with running(model | {"compile": True}, **fields) as fast, running(model, **fields) as plain:
        for ids in (torch.randint(9, shape) for shape in [(4, 7), (3, 9)]):
            for pipeline in (fast, plain):
                pipeline.train()(ids=ids)["model.loss"].backward()
            assert_close(fast.gradients(), plain.gradients())
        assert len(graphs) == 1 and "tag_activation_checkpoint" in graphs[0].code
