"""Tiny models with a tokenizer of one letter a word, and pipelines of them in this process."""

import contextlib
import io
import itertools

import numpy as np
import pytest
import soundfile
import torch

import hetero

transformers = pytest.importorskip("transformers")

# transformers reads stop strings with the help of the last.
WORDS = ["<start>", "<pad>", "<end>", "<unknown>", *"abcdefghijklmnopqrs", "abcdef"]
TEXTS = ["a b c d e f g", "h", "i j k", "l m n", "o p q r s"]
# A role is written as one of the last letters.
CHAT = {
    "chat_template": "{% set roles = {'system': 'p', 'user': 'q', 'assistant': 'r', 'tool': 's'} %}"
    "{% for m in messages %}<start> {{ roles[m.role] }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start> r {% endif %}"
}
MESSAGES = {"messages": {"dtype": "messages"}}
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.5,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}


def save(folder, kind, tokenizer=None, **sizes):
    """The model, in eval mode. `tokenizer` holds that one's options."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    model_class = getattr(transformers, kind)
    config = model_class.config_class
    usual = SIZES | {"intermediate_size": 16}
    if config.model_type == "t5":
        usual = {"vocab_size": len(WORDS), "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1}
        usual |= {"decoder_start_token_id": 1, "pad_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = model_class(config(**usual | sizes)).eval()
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<start>", "pad_token": "<pad>", "eos_token": "<end>"}
    options = special | {"model_input_names": ["input_ids", "attention_mask"]} | (tokenizer or {})
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options).save_pretrained(folder)
    return model


def ids_of(text):
    return torch.tensor([[WORDS.index(word) for word in text.split()]])


def talk(*texts):
    """The user and the assistant in turns."""
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]


def hf(name, kind, model, inputs=None, **args):
    module = {"name": name, "type": f"hf.{kind}", "args": {"name": str(model), **args}}
    return module | ({"inputs": inputs} if inputs else {})


def spec_of(*modules, inputs=None, **fields):
    return {"inputs": inputs or {"text": {"dtype": "string"}}, "modules": list(modules), **fields}


@contextlib.contextmanager
def running(*modules, **fields):
    with hetero.Pipeline(spec_of(*modules, **fields), in_process=True) as pipeline:
        yield pipeline


def answer(texts, *modules, **fields):
    """Of the last module."""
    with running(*modules, **fields) as pipeline, torch.no_grad():
        return pipeline(text=texts)[modules[-1]["name"]]


def clip(seconds, pitch=0.3):
    """Its samples, and its file."""
    samples = (np.sin(np.arange(int(16000 * seconds)) * pitch) / 2).astype(np.float32)
    file = io.BytesIO()
    soundfile.write(file, samples, 16000, "FLOAT", format="WAV")
    return samples, file.getvalue()
