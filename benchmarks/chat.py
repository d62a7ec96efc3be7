"""Chat requests to `hetero serve`, beside `transformers serve` and plain `generate`.

    python benchmarks/chat.py [--rounds 3]   # about five minutes; with --rounds 1, two

Method. SmolLM2-135M-Instruct in float32 on the CPU, greedy, streamed to the `openai` client over
loopback. 16 prompts of mixed lengths ask for 8 to 64 tokens each. Both servers batch continuously,
and the peer is suspended while the others are timed. hetero's texts must be the same one at
a time and at once, and the lone stream's must be `generate`'s. A figure is the median of the
rounds, and a ratio that of the rounds' own.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import openai
import psutil
import torch
import transformers
from peers.process import ALL_CORES, contender_process, free_port, suspended, wait_until
from peers.texts import paragraphs
from report import hardware, print_table, verdict

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMITS = [8, 64, 16, 48, 24, 56, 32, 40] * 2
LONE_TOKENS = 64
PEER = ["serve", MODEL, "--continuous-batching", "--device", "cpu", "--dtype", "float32"]
PEER += ["--cb-block-size", 32, "--cb-num-blocks", 512, "--cb-max-batch-tokens", 512]  # as hetero's

Request = tuple[list[Any], int]


class Streamed(NamedTuple):
    text: str
    tokens: int
    first: float  # by `time.perf_counter()`
    last: float


def requests_of(round: int) -> list[Request]:
    """New ones each round, since the peer keeps the prompts that it has read."""
    texts = paragraphs()[round * len(LIMITS) :]
    starts = [" ".join(text.split()[: 4 + 2 * at]) for at, text in enumerate(texts[: len(LIMITS)])]
    talks = [[{"role": "user", "content": f"Explain at length: {start}"}] for start in starts]
    return list(zip(talks, LIMITS, strict=True))


def stream(client: openai.OpenAI, request: Request) -> Streamed:
    options: dict[str, Any] = {"stream_options": {"include_usage": True}, "temperature": 0}
    chunks = client.chat.completions.create(
        model=MODEL, messages=request[0], max_tokens=request[1], stream=True, **options
    )
    text, tokens, first = "", 0, 0.0
    for chunk in chunks:
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
        first = first or (time.perf_counter() if text else 0.0)
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return Streamed(text, tokens, first, time.perf_counter())


def rate(client: openai.OpenAI, requests: Sequence[Request], at_once: int) -> tuple[float, Any]:
    """Tokens a second, and the texts."""
    started = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        answers = list(pool.map(lambda request: stream(client, request), requests))
    seconds = time.perf_counter() - started
    return sum(answer.tokens for answer in answers) / seconds, [answer.text for answer in answers]


def plain_rate(model: Any, tokenizer: Any, request: Request) -> tuple[float, list[str]]:
    started = time.perf_counter()
    inputs = tokenizer.apply_chat_template(
        request[0], add_generation_prompt=True, return_tensors="pt"
    )
    made = model.generate(**inputs, max_new_tokens=request[1], do_sample=False)
    new = made[0, inputs["input_ids"].shape[1] :]
    text = tokenizer.decode(new, skip_special_tokens=True)
    return len(new) / (time.perf_counter() - started), [text]


def lone_rates(client: openai.OpenAI, model: Any, tokenizer: Any, request: Request) -> list[float]:
    """Of a stream and of `generate`, which take three turns."""
    turns = []
    for _ in range(3):
        streamed, text = rate(client, [request], 1)
        plain, expected = plain_rate(model, tokenizer, request)
        assert text == expected
        turns.append((streamed, plain))
    return [statistics.median(rates) for rates in zip(*turns, strict=True)]


def overtaking(client: openai.OpenAI, long: Request, short: Request) -> tuple[float, float]:
    """From the short one's start: the seconds to its first token, and to the long one's last."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(stream, client, long)
        time.sleep(0.5)
        started = time.perf_counter()
        return stream(client, short).first - started, running.result().last - started


def start(stack: ExitStack, module: str, arguments: list[Any]) -> tuple[Any, Any]:
    port = free_port()
    arguments = [*arguments, "--host", "127.0.0.1", "--port", port]
    process = stack.enter_context(
        contender_process(module, arguments, time_limit=1800, settings=ALL_CORES)
    )
    http = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=http
    )
    return client, process


def is_serving(client: openai.OpenAI) -> bool:
    try:
        return bool(stream(client, ([{"role": "user", "content": "Are you there?"}], 8)))
    except openai.APIConnectionError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(hardware("torch", "transformers"))
    figures = []
    with ExitStack() as stack:
        own, own_process = start(stack, "hetero", ["serve", MODEL, "--dtype", "float32"])
        peer, peer_process = start(stack, "transformers.cli.transformers", PEER)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        wait_until(lambda: is_serving(own), own_process)
        wait_until(lambda: is_serving(peer), peer_process)
        plain_rate(model, tokenizer, requests_of(0)[0])
        for round in range(rounds):
            requests = requests_of(round)
            lone = requests[1][0], LONE_TOKENS
            with suspended(psutil.Process(peer_process.pid)):
                serial, alone = rate(own, requests, 1)
                together, texts = rate(own, requests, len(requests))
                waits = overtaking(own, lone, requests[0])
                streamed, plain = lone_rates(own, model, tokenizer, lone)
            assert texts == alone
            peers = rate(peer, requests, len(requests))[0]
            figures.append((together, serial, peers, streamed, plain, *waits))
    report(figures)


def report(figures: list[tuple[float, ...]]) -> None:
    def row(label: str, one: int, other: int, floor: float) -> list[object]:
        ratio = statistics.median(own[one] / own[other] for own in figures)
        medians = [f"{statistics.median(own[at] for own in figures):.1f}" for at in (one, other)]
        return [label, *medians, f"{ratio:.2f}", f"{floor:.2f}", verdict(ratio >= floor)]

    rows = [
        row("16 at once, and one at a time (tokens/s)", 0, 1, 2.5),
        row("16 at once, and transformers serve (tokens/s)", 0, 2, 1),
        row("A lone stream, and generate (tokens/s)", 3, 4, 1 / 1.1),
        row("A long one's last token, and a later short one's first (s)", 6, 5, 1),
    ]
    print_table(["", "First", "Second", "Ratio", "At least", "Met"], rows)


if __name__ == "__main__":
    main()
