"""Granite with its experts on the host or on a worker, beside plain transformers in one process.

    python benchmarks/experts.py [--only tokens training] [--rounds 3] [--device cuda]

Method. Everything is in bfloat16 and on all the cores. hetero runs a spec on real Ray, so its times
include the request. The contenders take turns, and a ratio is the median of the rounds' own.

tokens: greedy generation of 32 tokens after a prompt of one. The bandwidth is the bytes that a
token must read, over its time, as a share of what a sum over 1 GiB reaches.

training: both have LoRA of rank 8 on q_proj and v_proj. A prompt is the loss of 512 tokens, and a
step is AdamW's on two rows of 128. The perplexity is that of 1,024 tokens of Python's help texts,
before any step.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from peers import llama_cpp
from report import hardware, print_table, verdict

import hetero

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LORA = {"r": 8, "target_modules": ["q_proj", "v_proj"]}
TOKENS = 32
PLACED = {
    "host": {"device_map": {"*.experts": "host"}},
    "int8": {"device_map": {"*.experts": "host"}, "quantize": "int8"},
    "worker": {"device_map": {"*.experts": "cpu"}},
}
TOKEN_TARGETS = {"host": 0.8, "int8": 0.65, "worker": 1.15}
TIMES: list[list[str]] = []
OTHERS: list[list[str]] = []


def pipeline_of(placed: str, device: str, module: dict[str, Any], **fields: Any) -> hetero.Pipeline:
    module = {"name": "model", "device": device, **PLACED[placed], **module}
    inputs = {"ids": {"dtype": "int64", "shape": [-1, -1]}}
    spec = {"dtype": "bfloat16", "fallback": "cpu", "inputs": inputs, "modules": [module]}
    return hetero.Pipeline(spec | fields)


def seconds_of(work: Callable[[], Any]) -> float:
    time.sleep(0.1)  # for the last contender's threads to stop spinning
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def bandwidth() -> float:
    values = torch.ones(1 << 28)
    return values.nbytes / min(seconds_of(values.sum) for _ in range(3))


def bytes_of_a_token(plain: Any, is_int8: bool) -> float:
    used = plain.config.num_experts_per_tok / plain.config.num_local_experts
    return sum(
        weight.numel()
        * (used if ".experts." in name else 1)
        * (1 if is_int8 and "proj" in name else 2)
        for name, weight in plain.named_parameters()
    )


def compare(
    work: str, placed: str, both: list[Callable[[], Any]], rounds: int, most: float, count: int = 1
) -> float:
    """It adds a row to the table, and gives hetero's seconds for one of `count`."""
    times = [[seconds_of(contender) / count for contender in both] for _ in range(rounds)]
    ratio = statistics.median(own / plain for plain, own in times)
    plain, own = map(statistics.median, zip(*times, strict=True))
    judged = f"{ratio:.2f}× (at most {most}×, {verdict(ratio <= most)})"
    TIMES.append([work, placed, f"{plain * 1000:,.0f}", f"{own * 1000:,.0f}", judged])
    return own


@torch.no_grad()
def time_tokens(plain: Any, ids: torch.Tensor, placed: str, options: Any) -> None:
    settings = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
    module = {"type": "hf.Generate", "args": {"name": MODEL, **settings}}
    with pipeline_of(placed, options.device, module) as pipeline:
        prompt = ids[:, :1]
        both = [
            partial(plain.generate, prompt.to(plain.device), **settings),
            partial(pipeline, prompt),
        ]
        for warm_up in both:
            warm_up()
        own = compare("A token", placed, both, options.rounds, TOKEN_TARGETS[placed], TOKENS)
        plan = pipeline.plan
    share = bytes_of_a_token(plain, "int8" in placed) / own / bandwidth()
    OTHERS.append([placed, "Share of the memory's bandwidth", f"{share:.0%}"])
    on_gpu = plan.workers[0].memory.gpu - sum(cache.bytes for cache in plan.caches)
    if on_gpu > 0:
        share = on_gpu / (on_gpu + sum(worker.memory.host for worker in plan.workers))
        OTHERS.append([placed, "The GPU's share of the weights", f"{share:.0%}"])


def time_training(base: Any, ids: torch.Tensor, placed: str, options: Any) -> None:
    plain = peft.get_peft_model(base, peft.LoraConfig(**LORA))
    optimizer = torch.optim.AdamW([weight for weight in plain.parameters() if weight.requires_grad])
    prompt, batch = ids[:, :512], ids[0, :256].view(2, -1)

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        return plain(ids.to(base.device), labels=ids.to(base.device)).loss

    def step() -> None:
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()

    module = {"type": "hf.Model", "args": {"name": MODEL, "lora": LORA}}
    module["inputs"] = {"input_ids": "ids", "labels": "ids"}
    fields = {"outputs": "model.loss", "loss": "model.loss", "optimizer": "AdamW"}
    with pipeline_of(placed, options.device, module, **fields) as pipeline:
        with torch.no_grad():
            perplexity = math.exp(pipeline(ids[:, :1024])["model.loss"])
            OTHERS.append([placed, "Perplexity", f"{perplexity:.3f}"])
            both = [lambda: loss_of(prompt).item(), partial(pipeline, prompt)]
            compare("A prompt", placed, both, options.long_rounds, 1)
        both = [step, partial(pipeline.train_step, {"ids": batch})]
        both[1]()  # the first takes a snapshot
        compare("A step", placed, both, options.long_rounds, 1)
    plain.unload()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    works = {"tokens": time_tokens, "training": time_training}
    parser.add_argument("--only", nargs="+", choices=list(works), default=list(works))
    parser.add_argument("--placed", nargs="+", choices=list(PLACED), default=list(PLACED))
    parser.add_argument("--rounds", type=int, default=3, help="of tokens")
    parser.add_argument("--long-rounds", type=int, default=1, help="of a prompt and of a step")
    parser.add_argument("--device", default="cuda", help="of all but the experts, if there is one")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-bench, to time it too")
    options = parser.parse_args()

    print(hardware("torch", "transformers"))
    plain = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    plain.to(options.device if torch.cuda.is_available() else "cpu")
    text = " ".join(" ".join(topics[name] for name in sorted(topics)[:8]).split())
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    for name in options.only:
        for placed in options.placed:
            works[name](plain, ids, placed, options)
    if options.llama_cpp:
        for kind, seconds in llama_cpp.seconds_of_a_token(plain, options.llama_cpp, TOKENS):
            OTHERS.append([f"llama.cpp, {kind}", "A token, ms", f"{seconds * 1000:,.0f}"])
    print_table(["Work", "Experts", "Plain, ms", "hetero", "Ratio"], TIMES)
    print_table(["Experts", "Figure", ""], OTHERS)


if __name__ == "__main__":
    main()
