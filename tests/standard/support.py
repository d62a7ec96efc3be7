"""Tiny models that sentence-transformers saves, and speech."""

import io
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import soxr
import torch

transformers = pytest.importorskip("transformers")
library = pytest.importorskip("sentence_transformers")
layers = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

WHISPER = "openai/whisper-tiny"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrsABC:"]
TEXTS = ["a b c d e f g", "h", "", "A B [SEP] c", "o p q r s " * 40, "i j k é"]
PROMPTS = {"query": "q : ", "document": "d e f : "}


def save_bert(folder, kind="BertModel", **options):
    """It tells capitals from small letters."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(WORDS), **sizes, **options)
    getattr(transformers, kind)(config).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    return str(folder)


def save_embedder(folder, *modules, max_seq_length=20, **options):
    encoder = layers.Transformer(save_bert(folder / "base"), max_seq_length=max_seq_length)
    model = library.SentenceTransformer(modules=[encoder, *modules], **options)
    model.save(str(folder), create_model_card=False)
    shutil.rmtree(folder / "base")
    return str(folder)


def speech(words, repeats=1):
    """The samples at 16 kHz, and their file."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    spoken = subprocess.check_output(["espeak-ng", "-s", "130", "--stdout", words])
    samples = soxr.resample(*soundfile.read(io.BytesIO(spoken), dtype="float32"), 16000)
    samples = np.tile(samples, repeats)
    soundfile.write(file := io.BytesIO(), samples, 16000, "FLOAT", format="WAV")
    return samples, file.getvalue()
