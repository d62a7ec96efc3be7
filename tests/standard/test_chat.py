"""Chat and completions on one real server, through the `openai` client, beside `generate`."""

import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import load, save

from tests.pretrained import support
from tests.pretrained.support import CHAT, MESSAGES, TEXTS, WORDS, hf, talk, transformers
from tests.server import Server, wait_until
from tests.standard.test_routes import client_of, openai

POSITIONS = 4096
ENDLESS = {"logit_bias": {WORDS.index("<end>"): -100}, "max_tokens": 4000}
# With this template the model calls a tool by writing "a", its name, and "b".
CALLS = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<start> r",
    "fields": {
        "tool_calls": {
            "open_pattern": r"a (?P<name>\w) ",
            "close": "b",
            "repeats": True,
            "content": "text",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{}"}},
        },
        "content": {"close": "<end>", "content": "text"},
    },
}
CALLING = "{% for m in messages if m.tool_calls %}q {% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "c", "parameters": {"type": "object"}}}]


def chain(name, folder, *, before=(), after=(), **args):
    modules = (
        hf("tokens", "Chat", folder),
        hf("model", "Generate", folder, max_new_tokens=6, **args),
    )
    modules = [*before, *modules, hf("answer", "Decode", folder), *after]
    return {"name": name, "task": "chat", "inputs": MESSAGES, "modules": modules}


def step(name):
    return {"name": name, "function": f"tests.standard.steps:{name}"}


def save_scripted(folder, script):
    """A model that follows each of these words with the next."""
    shows_tools = {"chat_template": "{% if tools %}s {% endif %}" + CALLING + CHAT["chat_template"]}
    options = shows_tools | {"response_template": CALLS}
    model = support.save(folder, "LlamaForCausalLM", options, hidden_size=len(WORDS))
    ids = support.ids_of(script)[0]
    with torch.no_grad():
        for weight in model.model.layers.parameters():
            weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(len(WORDS)))
        model.lm_head.weight.zero_()[ids[1:], ids[:-1]] = 1
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def model(folder):
    sizes = {"max_position_embeddings": POSITIONS, "num_key_value_heads": 1}
    return support.save(folder / "llama", "LlamaForCausalLM", CHAT, **sizes)


@pytest.fixture(scope="module")
def server(folder, model):
    llama = folder / "llama"
    save_scripted(folder / "caller", "r d e a c f b <end>")
    specs = [
        chain("own", llama, before=[step("brief")], after=[step("shout")]),
        chain("plain", llama, use_cache=False) | {"batching": {"max_size": 8}},
        chain("broken", llama, after=[step("letters")]),
        chain("caller", folder / "caller"),
        {"name": "parrot", "task": "chat", "inputs": MESSAGES, "modules": [step("parrot")]},
    ]
    specs[0]["modules"][2]["worker"], specs[0]["workers"] = "twice", {"twice": {"replicas": 2}}
    for spec in specs:
        (folder / f"{spec['name']}.json").write_text(json.dumps(spec))
    with Server(llama, *folder.glob("*.json"), token="secret") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(folder, model):
    return transformers.AutoTokenizer.from_pretrained(folder / "llama")


@pytest.fixture(scope="module")
def expected(model, tokenizer):
    def generate(messages, count, **options):
        """The text, the finish reason and both counts of tokens."""
        if isinstance(messages, str):
            ids = support.ids_of(messages)
        else:
            rendering = {"add_generation_prompt": True, "return_tensors": "pt"}
            ids = tokenizer.apply_chat_template(messages, **rendering)["input_ids"]
        new = model.generate(ids, max_new_tokens=count, **options)[0, ids.shape[1] :]
        reason = "stop" if new[-1] == tokenizer.eos_token_id else "length"
        return tokenizer.decode(new, skip_special_tokens=True), reason, ids.shape[1], len(new)

    return generate


def ask(client, messages, model="llama", stream=False, **options):
    """As `expected` gives it. A stream's chunks are joined."""
    create = partial(client.chat.completions.create, model=model, messages=messages, **options)
    if not stream:
        answer = create()
        text, reason = answer.choices[0].message.content, answer.choices[0].finish_reason
    else:
        *chunks, answer = create(stream=True, stream_options={"include_usage": True})
        assert chunks[0].choices[0].delta.role == "assistant"
        assert not answer.choices
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        reason = chunks[-1].choices[0].finish_reason
    return text, reason, answer.usage.prompt_tokens, answer.usage.completion_tokens


def metric(server, name, pipeline="llama"):
    start = f'hetero_{name}{{pipeline="{pipeline}"}} '
    lines = server.http.get("/metrics").text.splitlines()
    return next(float(line.removeprefix(start)) for line in lines if line.startswith(start))


def endless(client, model="llama", **options):
    create = client.chat.completions.create
    return create(model=model, messages=talk("a"), stream=True, **ENDLESS | options)


@pytest.mark.parametrize("name", ["llama", "plain"])
def test_greedy_text_is_transformers_own_whatever_else_runs(client, expected, name):
    cases = [(talk(text), count) for text in TEXTS for count in (1, 9, 70)]
    cases.append((talk("a b", "c"), 9))  # the assistant spoke last, and gets a new turn

    def one(number):
        messages, count = cases[number]
        return ask(client, messages, name, number % 2, temperature=0, max_tokens=count)

    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(one, range(len(cases)))) == [expected(*case) for case in cases]


@pytest.mark.parametrize("name", ["llama", "plain"])
def test_samples_differ_unless_seeded(client, name):
    def sample(**options):
        options = ENDLESS | {"max_tokens": 20, "temperature": 1.5} | options
        answer = client.chat.completions.create(model=name, messages=talk("a"), **options)
        return [choice.message.content for choice in answer.choices]

    assert sample() != sample()
    first = sample(seed=3, n=3)
    assert len(set(first)) == 3
    with ThreadPoolExecutor(4) as pool:
        same, other, one, _ = pool.map(
            lambda k: sample(**k), [{"seed": 3, "n": 3}, {"seed": 4}, {"seed": 3}, {}]
        )
    assert (same, one) == (first, first[:1])
    assert other != one
    assert sample(top_p=0) == sample(extra_body={"top_k": 1}) == sample(temperature=0)


@pytest.mark.parametrize("name", ["llama", "plain"])
def test_each_choice_of_each_prompt_is_sampled_by_itself(client, name):
    def sample(seed):
        options = ENDLESS | {"max_tokens": 20, "temperature": 1.5, "n": 2, "seed": seed}
        answer = client.completions.create(model=name, prompt=["a"] * 20, **options)
        return [choice.text for choice in answer.choices]

    assert len(set(sample(None))) == len(set(alone := sample(3))) == 40
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(sample, [3] * 3)) == [alone] * 3


def test_earlier_calls_that_the_template_would_leave_out_are_refused(client):
    call = {"id": "1", "type": "function", "function": {"name": "c", "arguments": "{}"}}
    messages = [*talk("a"), {"role": "assistant", "tool_calls": [call]}, *talk("b")]
    with pytest.raises(openai.BadRequestError, match=r"tool_calls, which .* leaves out"):
        client.chat.completions.create(model="llama", messages=messages)


def test_a_null_asks_for_nothing(client):
    options = {"model": "llama", "messages": talk("a"), "max_tokens": 1}
    assert client.chat.completions.create(**options, verbosity=None, prediction=None).choices
    with pytest.raises(openai.BadRequestError, match="cannot honour that 'min_tokens'"):
        client.chat.completions.create(**options, extra_body={"min_tokens": 1})


@pytest.mark.parametrize("name", ["llama", "plain"])
@pytest.mark.parametrize("stream", [False, True])
def test_stop_and_penalties(client, expected, name, stream):
    options = ENDLESS | {"max_tokens": 30, "temperature": 0}
    whole = expected(talk("h"), 30, suppress_tokens=[2])[0]
    stop = whole[10:15]
    text, reason, _, tokens = ask(client, talk("h"), name, stream, stop=["zz", stop], **options)
    assert (text, reason) == (whole.partition(stop)[0], "stop")
    assert tokens < 30
    penalized = ask(client, talk("h"), name, stream, frequency_penalty=2, **options)[0]
    assert len(set(penalized.split())) > len(set(whole.split()))
    found = ask(client, talk("h"), name, stream, extra_body={"repetition_penalty": 3}, **options)
    assert found == expected(talk("h"), 30, suppress_tokens=[2], repetition_penalty=3.0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_prompts_as_they_are(client, expected):
    create = partial(client.completions.create, model="llama", temperature=0, max_tokens=7)
    answer, wanted = create(prompt=TEXTS, n=2), [expected(text, 7) for text in TEXTS]
    found = [(choice.text, choice.finish_reason) for choice in answer.choices]
    assert found[::2] == found[1::2] == [row[:2] for row in wanted]
    assert answer.usage.prompt_tokens == sum(row[2] for row in wanted)
    assert answer.usage.completion_tokens == 2 * sum(row[3] for row in wanted)
    chunks = create(prompt=TEXTS[0], stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == TEXTS[0] + wanted[0][0]


@pytest.mark.parametrize("name", ["llama", "plain"])
def test_a_request_leaves_with_its_client(server, client, expected, name):
    before = metric(server, "generated_tokens_total", name)
    with endless(client, name) as stream:
        next(stream)
        if name == "llama":  # and another joins it meanwhile
            assert ask(client, talk("h"), max_tokens=1) == expected(talk("h"), 1)
            assert metric(server, "queue_length") == 1
    wait_until(lambda: not metric(server, "queue_length", name))
    assert ask(client, talk("h"), name, max_tokens=3) == expected(talk("h"), 3)
    assert 0 < metric(server, "generated_tokens_total", name) - before < ENDLESS["max_tokens"]
    assert metric(server, "time_to_first_token_seconds_count", name) > 1
    assert "tokens/s" in server.http.get("/status").text


def test_a_reader_that_stalls_holds_no_place(server):
    body = {"model": "llama", "messages": talk("a"), "stream": True, "n": 16}
    content = json.dumps(body | ENDLESS | {"max_tokens": 100})
    before = metric(server, "generated_tokens_total")
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.connect(("127.0.0.1", server.port))
        head = (
            "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer secret"
        )
        reader.sendall(f"{head}\r\ncontent-length: {len(content)}\r\n\r\n{content}".encode())
        wait_until(lambda: metric(server, "generated_tokens_total") == before + 1600)
        wait_until(lambda: not metric(server, "queue_length"))


def test_a_stream_goes_on_after_its_worker_is_lost(server, client):
    options = {"max_tokens": 600, "temperature": 1, "seed": 5}
    workers = server.http.get("/v1/pipelines/llama").json()["workers"]
    with endless(client, **options) as stream:
        chunks = [next(stream) for _ in range(5)]
        os.kill(next(own["pid"] for own in workers if "model" in own["modules"]), signal.SIGKILL)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in [*chunks, *stream])
    assert metric(server, "restarts_total") == 1
    assert text == ask(client, talk("a"), **ENDLESS | options)[0]


@pytest.mark.parametrize("stream", [False, True])
def test_steps_of_ones_own_are_never_passed_over(client, expected, stream):
    messages = [{"role": "system", "content": "a b"}, *talk("h")]
    text, *rest = expected(messages, 6)
    assert ask(client, talk("h"), "own", stream) == (text.upper(), *rest)
    assert ask(client, talk("h"), "own", stream, stop=text[2])[0] == text.split(text[2])[0].upper()
    assert ask(client, talk("a b c"), "parrot", stream, stop="c") == ("a b ", "stop", 0, 0)


def test_a_stream_that_fails_ends_with_an_error_event(client):
    with endless(client, "broken", max_tokens=300) as stream:
        assert next(stream).choices[0].delta.role == "assistant"
        with pytest.raises(openai.APIError, match="is not a text for each row"):
            next(stream)


@pytest.mark.slow
def test_a_stream_that_outlasts_the_server_ends_with_an_error_event(folder):
    sizes = {"max_position_embeddings": 1 << 16, "num_key_value_heads": 1}
    support.save(folder / "long", "LlamaForCausalLM", CHAT, **sizes)
    (folder / "long.yaml").write_text(
        json.dumps(chain("long", folder / "long", cache_tokens=1 << 16))
    )
    with Server(folder / "long.yaml", "--deadline", 8) as server, client_of(server) as client:
        with endless(client, "long", max_tokens=32_000) as stream:
            next(stream)
            server.process.terminate()
            with pytest.raises(openai.APIError, match="the server stopped"):
                list(stream)
        assert server.stop() == 0 and "Traceback" not in server.log


def test_workers_in_the_servers_process_answer_too(folder, expected):
    with Server(folder / "llama", "--in-process") as server, client_of(server) as client:
        assert ask(client, talk("h"), stream=True, max_tokens=9) == expected(talk("h"), 9)


def test_new_weights_reach_every_replica(server, client):
    address = "/v1/pipelines/own/weights"
    saved, before = server.http.get(address).content, ask(client, talk("h"), "own")
    weights = load(saved)
    weights["model.model.lm_head.weight"][:] = 0  # so the first token wins, which has no text
    server.http.put(address, content=save(weights)).raise_for_status()
    assert [ask(client, talk("h"), "own")[0] for _ in range(4)] == [""] * 4
    server.http.put(address, content=saved).raise_for_status()
    assert ask(client, talk("h"), "own") == before


def test_calls_of_tools_are_parsed(client):
    options = {"model": "caller", "messages": talk("h"), "tools": TOOLS, "max_tokens": 12}
    answer = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for (choice,) in (answer.choices, streamed.choices):
        assert (choice.message.content, choice.finish_reason) == ("d e", "tool_calls")
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("c", "{}")
    unused = client.chat.completions.create(**options, tool_choice="none")
    assert unused.choices[0].message.content == "d e a c f b"
    assert unused.usage.prompt_tokens == answer.usage.prompt_tokens - 1
    result = {"role": "tool", "tool_call_id": call.id, "content": "g"}
    options["messages"] += [answer.choices[0].message, result]
    assert client.chat.completions.create(**options).choices


PICTURE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/cat.png"}}


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"messages": talk("a " * 5000)}, "messages", "5,005 tokens, more than the model's 4,096"),
        ({"max_tokens": 5000, "stream": True}, "messages", "6 tokens and 5,000 new .* 4,096"),
        ({"max_tokens": 10**6}, "max_tokens", "32768"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differ"),
        ({"n": 129}, "n", "128"),
        ({"n": 128, "messages": talk("a" * 70_000)}, "messages", "over the limit"),
        ({"temperature": -1}, "temperature", ">= 0"),
        ({"logit_bias": {"99": 1}}, "modules.model", "unknown token"),
        ({"logprobs": True}, "logprobs", "cannot honour"),
        ({"response_format": {"type": "json_object"}}, "response_format", "cannot honour"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice", '"auto" or "none"'),
        ({"tools": TOOLS}, "modules.tokens", "cannot show"),
        ({"tools": TOOLS, "model": "own"}, "tools", "does not end in"),
        ({"temperature": 1, "model": "parrot"}, "temperature", "no hf.Generate"),
        ({"extra_body": {"typical_p": 0.5}}, "typical_p", "unknown field"),
        ({"messages": []}, "messages", "0 messages"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "messages", "give only"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_in_openais_form(client, options, param, words):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**{"model": "llama", "messages": talk("a")} | options)
    assert re.search(words, caught.value.body["message"])
    assert caught.value.param == param
    assert (caught.value.code == "context_length_exceeded") == ("4,096" in words)


def test_an_answer_takes_the_room_that_is_left(client):
    options = {"logit_bias": ENDLESS["logit_bias"]}
    assert ask(client, talk("a " * (POSITIONS - 8)), **options)[1:] == ("length", POSITIONS - 3, 4)
