"""Times one model's tokens. Usage: python -m peers.time_tokens RESULT_FILE MODEL ROUNDS DEVICE"""

import copy
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hetero
from peers.process import hand_in

LENGTHS = 16, 1000
NEW_TOKENS = 24


class Model(NamedTuple):
    title: str
    name: str
    auto_class: str
    blocks: tuple[str, ...]
    on_second_worker: tuple[str, ...] = ()


MODELS = {
    "smollm2": Model(
        "SmolLM2-135M",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        ("model.layers",),
    ),
    "smollm2-divided": Model(
        "SmolLM2-135M on two workers",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        ("model.layers",),
        tuple(f"model.layers.{number}" for number in range(15, 30)),
    ),
    "t5": Model(
        "T5-small",
        "google-t5/t5-small",
        "AutoModelForSeq2SeqLM",
        ("encoder.block", "decoder.block"),
    ),
}


def generate(model: Any, prompt: Tensor) -> tuple[list[int], float]:
    """The tokens, and the median of their seconds."""
    times = []

    def note_time(_: Tensor, scores: Tensor) -> Tensor:
        scores[0, 0].item()  # which waits for a GPU
        times.append(time.perf_counter())
        return scores

    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    prompt = prompt.to(model.device)
    tokens = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), logits_processor=[note_time], **options
    )
    return tokens[0].tolist(), statistics.median(end - start for start, end in pairwise(times))


def main(result_file: str, name: str, rounds: str, device: str) -> None:
    import transformers

    from peers.texts import paragraphs

    model = MODELS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name)
    text = tokenizer(" ".join(paragraphs()[:100]), return_tensors="pt").input_ids
    plain = getattr(transformers, model.auto_class).from_pretrained(model.name, dtype="float32")
    device_map = dict.fromkeys(model.blocks, device)
    device_map |= dict.fromkeys(model.on_second_worker, "cuda" if device == "cpu" else "cpu")
    split = hetero.distribute(copy.deepcopy(plain), device_map, fallback="cpu")
    plain.to(device)
    results = []
    for length in LENGTHS:
        seconds = []
        for _ in range(1 + int(rounds)):  # the first warms up
            (expected, theirs), (tokens, ours) = (
                generate(each, text[:, :length]) for each in (plain, split)
            )
            assert tokens == expected, "the split model gave other tokens"
            seconds.append((theirs, ours))
        results.append(list(zip(*seconds[1:], strict=True)))
    hand_in(Path(result_file), results)


if __name__ == "__main__":
    main(*sys.argv[1:])
