"""Continuous batching beside `generate` on each prompt alone, and the text as it grows."""

import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.errors import ModuleError, SpecError
from hetero.modules.hf import Generate, Tokenizer
from hetero.modules.hf.answers import Answer, CallReader, ChatSettings, TextReader
from hetero.modules.hf.continuous import Engine
from tests.pretrained.support import TEXTS, hf, ids_of, running, save, spec_of, transformers

GROUPED = {"num_key_value_heads": 1, "num_hidden_layers": 2}
SLIDING = GROUPED | {"sliding_window": 4, "head_dim": 8}
EXPERTS = GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}
NINE = {"max_new_tokens": 9, "min_new_tokens": 9}


def modules_of(folder, fields=None, **args):
    return hf("tokens", "Tokenizer", folder), hf("new", "Generate", folder, **args) | (fields or {})


def alone(model, texts, **options):
    made = [model.generate(ids_of(text), **options) for text in texts]
    return torch.cat([row[:, -options["max_new_tokens"] :] for row in made])


@pytest.fixture
def steps(monkeypatch):
    """The engine, once for each of its steps."""
    taken, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: taken.append(self) or step(self))
    return taken


@pytest.mark.parametrize(
    ("kind", "sizes", "fields"),
    [
        ("MistralForCausalLM", SLIDING, {}),
        ("Gemma2ForCausalLM", SLIDING | {"attn_logit_softcapping": None}, {}),
        ("GptOssForCausalLM", SLIDING | EXPERTS, {}),
        ("GraniteMoeForCausalLM", EXPERTS, {"device_map": {"*.experts": "host"}}),
    ],
)
def test_rows_share_their_steps_within_the_planned_cache(tmp_path, steps, kind, sizes, fields):
    model = save(tmp_path, kind, **sizes)
    with running(*modules_of(tmp_path, fields, **NINE)) as pipeline:
        assert_close(pipeline(text=TEXTS)["new"], alone(model, TEXTS, **NINE))
        (cache,) = pipeline.plan.caches
        assert "continuous" in str(pipeline.plan)
    assert len(steps) == 9
    assert steps[0]._manager.batch_processor.cache.cache_tensor.nbytes <= cache.bytes


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (
            "Gemma2ForCausalLM",
            SLIDING | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},
        ),
        ("LlamaForCausalLM", GROUPED | {"sliding_window": 2}),
        ("RecurrentGemmaForCausalLM", {"num_hidden_layers": 3, "num_key_value_heads": 1}),
    ],
)
def test_what_the_paged_cache_would_compute_otherwise_gives_generates_text(tmp_path, kind, sizes):
    model = save(tmp_path, kind, **sizes)
    with running(*modules_of(tmp_path, **NINE)) as pipeline:
        assert_close(pipeline(text=TEXTS)["new"], alone(model, TEXTS, **NINE))
        assert not pipeline.plan.caches


def test_a_full_cache_and_a_long_prompt_change_no_sample(tmp_path):
    save(tmp_path, "LlamaForCausalLM", max_position_embeddings=1024)
    texts = ["a b c " * 200, *(f"{text} " * 20 for text in TEXTS * 2)]
    options = {"max_new_tokens": 70, "min_new_tokens": 70, "do_sample": True, "top_p": 0.9}
    with running(*modules_of(tmp_path, use_cache=False, **options)) as pipeline:
        expected = pipeline(text=texts[:6])["new"]
    with running(*modules_of(tmp_path, cache_tokens=704, **options)) as pipeline:
        assert_close(pipeline(text=texts)["new"], torch.cat([expected, expected[1:]]))
        with pytest.raises(ModuleError, match=r"700 tokens and 70 new .* cache's 704 .*cache_tok"):
            pipeline(text=["a " * 700])


def test_a_jobs_batches_generate_continuously(tmp_path, steps):
    model = save(tmp_path, "LlamaForCausalLM")
    with running(*modules_of(tmp_path, **NINE)) as pipeline:
        made = [result["new"] for result in pipeline.map([TEXTS[:2], TEXTS[2:]])]
    assert_close(torch.cat(made), alone(model, TEXTS, **NINE))
    assert len(steps) == 2 * 9


def test_a_step_that_fails_leaves_the_next_request_unharmed(tmp_path, monkeypatch):
    model = save(tmp_path, "LlamaForCausalLM")
    with running(*modules_of(tmp_path, **NINE)) as pipeline:
        with monkeypatch.context() as patch:
            patch.setattr(Engine, "_forward", lambda *_: 1 / 0)
            with pytest.raises(ModuleError, match=r"module 'new' .* ZeroDivisionError"):
                pipeline(text=TEXTS)
        assert_close(pipeline(text=TEXTS)["new"], alone(model, TEXTS, **NINE))


@pytest.mark.parametrize(
    ("kind", "args", "fields", "reason"),
    [
        ("T5ForConditionalGeneration", {}, {}, "has an encoder"),
        ("BloomForCausalLM", {}, {}, "does not fit a Bloom"),
        ("LlamaForCausalLM", {"num_beams": 2}, {}, "neither greedy nor sampling"),
        ("LlamaForCausalLM", {}, {"device_map": {"model.layers.0": "cpu:1"}}, "other workers"),
        ("LlamaForCausalLM", {}, {"device_map": {"model.layers.0": "host"}}, "is on the host"),
    ],
)
def test_the_plan_says_what_is_batched_in_the_plain_way(tmp_path, kind, args, fields, reason):
    save(tmp_path, kind)
    plan = hetero.plan(spec_of(*modules_of(tmp_path, fields, **args)), in_process=True)
    assert not plan.caches
    assert any("in the plain way" in note and reason in note for note in plan.notes)


def test_the_cache_counts_as_memory(tmp_path):
    save(tmp_path, "MixtralForCausalLM", **EXPERTS)

    def plan(tokens):
        modules = modules_of(tmp_path, {"device_map": {"*.experts": "host"}}, cache_tokens=tokens)
        return hetero.plan(spec_of(*modules), in_process=True)

    small, large = plan(64), plan(6400)
    held = [
        sum(w.memory.gpu + w.memory.host for w in p.workers if w.memory) for p in (small, large)
    ]
    assert held[1] - held[0] == large.caches[0].bytes - small.caches[0].bytes > 0
    with pytest.raises(SpecError, match=r"modules\.new\.args: cache_tokens is 'all'"):
        plan("all")


@pytest.mark.parametrize("stop", [[], ["the end", "🙂x"]])
def test_pieces_add_up_to_the_decoded_text(pretrained, stop):
    tokenizer = pretrained(transformers.AutoTokenizer, "HuggingFaceTB/SmolLM2-135M-Instruct")
    text = "It isn 't the enemy , 日本語 🙂🙂 naïve . " * 9 + "This is the end of it."
    ids = tokenizer(text)["input_ids"]
    answer = Answer(0, [], len(ids), [], ChatSettings(stop=stop), TextReader(tokenizer))
    pieces = []
    for token in ids:
        answer.add(token)
        pieces.append(answer.piece())
    pieces.append(answer.last_piece())
    whole = tokenizer.decode(ids)
    assert "".join(piece.text for piece in pieces) == (whole.split("the end")[0] if stop else whole)
    assert len(pieces[-1].text) < 5
    assert pieces[-1].finish_reason == ("stop" if stop else "length")


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
@pytest.mark.parametrize("kind", ["T5ForConditionalGeneration", "BloomForCausalLM"])
def test_a_plain_batch_tells_each_rows_own_text(tmp_path, kind, options):
    model, told = save(tmp_path, kind), []
    tokenize = Tokenizer(str(tmp_path))
    chat = {"keywords": {"max_new_tokens": 5}}
    generate = Generate(str(tmp_path), **options)
    generate(tokenize(TEXTS), chat=chat, tell=lambda pieces, _: told.extend(pieces))
    for row, text in enumerate(TEXTS):
        made = model.generate(ids_of(text), max_new_tokens=5, **options)[0]
        new = made[1 if model.config.is_encoder_decoder else len(text.split()) :]
        expected = tokenize.tokenizer.decode(new, skip_special_tokens=True)
        pieces = [piece for piece in told if piece.row == row]
        assert ("".join(piece.text for piece in pieces), pieces[-1].tokens) == (expected, len(new))


CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("said", "text", "calls", "reason"),
    [
        (f"Let me look 🙂.\n{CALL}\n{CALL}<|im_end|>", "Let me look 🙂.", 2, "tool_calls"),
        ("<think>Hm.</think>\nNo need.<|im_end|>", "No need.", 0, "stop"),
        (f"Cut short.\n{CALL[:30]}", f"Cut short.\n{CALL[:30]}", 0, "length"),
        ("<tool_call>{oops}</tool_call>!<|im_end|>", "<tool_call>{oops}</tool_call>!", 0, "stop"),
    ],
)
def test_calls_are_read_as_transformers_knows_a_family_to_write_them(
    pretrained, said, text, calls, reason
):
    tokenizer = pretrained(transformers.AutoTokenizer, "HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt, ids = tokenizer(["<|im_start|>assistant\n", said])["input_ids"]
    with pytest.raises(ModuleError, match="cannot parse this model's calls"):
        CallReader(tokenizer, transformers.LlamaConfig(), prompt, [])
    reader = CallReader(tokenizer, transformers.Qwen2Config(), prompt, [])
    answer = Answer(0, prompt, len(ids), [tokenizer.eos_token_id], ChatSettings(), reader)
    pieces = [answer.piece() for token in ids if not answer.add(token)]
    last = answer.last_piece()
    assert "".join(piece.text for piece in [*pieces, last]) == text
    assert (last.tool_calls, last.finish_reason) == (
        [("weather", '{"city": "Oslo"}')] * calls,
        reason,
    )
