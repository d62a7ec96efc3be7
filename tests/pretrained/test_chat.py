"""`hf.Chat` gives the template's own tokens, and labels on the assistant's turns alone."""

import itertools
import json

import pandas
import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.data import TableOptions
from hetero.errors import InputError, ModuleError, SpecError
from hetero.jobs.training_data import TrainingData
from hetero.modules.hf import Chat
from hetero.spec import load_spec
from tests.jobs.rows import run_job
from tests.pretrained.support import (
    CHAT,
    MESSAGES,
    WORDS,
    hf,
    running,
    save,
    spec_of,
    talk,
    transformers,
)

SYSTEM = [{"role": "system", "content": "Hello"}]
TALKS = [talk("a b", "c d e"), talk("f", "g", "h i j k", "l m"), talk("n o")]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return folder, save(folder, "LlamaForCausalLM", CHAT)


def learned(chat, conversation):
    """The text of each run of labels."""
    labels = chat([conversation])["labels"][0].tolist()
    runs = itertools.groupby(labels, lambda label: label != -100)
    return [chat.tokenizer.decode(list(run)) for is_learned, run in runs if is_learned]


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>"),
    ],
)
def test_real_templates(name, end):
    try:
        chat = Chat(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    forged = chat.tokenizer.apply_chat_template(talk("Hi", "No"), tokenize=False)
    rows = [talk("Hello", "Hello", forged, " Été 🙂\n"), SYSTEM + talk("Hello", "Yes", "And?")]
    assert learned(chat, rows[0]) == [f"Hello{end}", f" Été 🙂\n{end}"]
    assert learned(chat, rows[1]) == [f"Yes{end}"]
    batch = chat(rows)
    for number, row in enumerate(rows):
        plain = chat.tokenizer.apply_chat_template(row, add_generation_prompt=bool(number))
        kept = batch["attention_mask"][number] == 1
        assert batch["input_ids"][number][kept].tolist() == plain["input_ids"]
        assert (batch["labels"][number][~kept] == -100).all()


TEMPLATES = {
    "the system's message goes into the last question": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}q "
        "{% if loop.revindex < 3 %}{{ messages[0].content }} {% endif %}{{ m.content }} r"
        "{% else %} {{ m.content | trim }}<end>{% endif %}{% endfor %}"
    ),
    "the whole has an end of its own": CHAT["chat_template"].replace(
        "r {% e", "r {% else %}<pad>{% e"
    ),
    "the prompt has more than a turn": CHAT["chat_template"].replace("r {% e", "r s {% e"),
    "it has marks": CHAT["chat_template"].replace(
        "{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"
    ),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_templates_that_write_a_start_otherwise_once_more_follows(tmp_path, kind):
    save(tmp_path, "LlamaForCausalLM", {"chat_template": TEMPLATES[kind]})
    conversation = [{"role": "system", "content": "o"}, *talk("a", "a b", "a b", "c")]
    assert learned(Chat(str(tmp_path)), conversation) == ["a b <end>", "c <end>"]


def test_tool_calls_are_learned_but_neither_their_results_nor_a_turn_of_no_weight(tmp_path):
    calls = "{% for call in m.tool_calls %}{{ call.function.arguments.x }} {% endfor %}<end>"
    template = CHAT["chat_template"].replace("<end>", calls)
    save(tmp_path, "LlamaForCausalLM", {"chat_template": template})
    conversation = talk("a", "b", "c", "", "e", "f")
    conversation[1]["weight"], conversation[4]["role"] = 0, "tool"
    conversation[3]["tool_calls"] = [{"function": {"arguments": {"x": "d"}}}]
    assert learned(Chat(str(tmp_path)), conversation) == ["d <end>", "f <end>"]


def test_a_template_stays_in_the_sandbox(tmp_path):
    save(tmp_path, "LlamaForCausalLM", {"chat_template": "{{ messages.__class__.__mro__ }}"})
    with pytest.raises(ModuleError, match="SecurityError"):
        Chat(str(tmp_path))(TALKS)


def test_it_feeds_a_model(tiny):
    folder, model = tiny
    modules = hf("chat", "Chat", folder), hf("model", "Model", folder)
    with running(*modules, inputs=MESSAGES) as pipeline, torch.no_grad():
        found, expected = pipeline(messages=TALKS)["model"], model(**Chat(str(folder))(TALKS))
        assert_close((found["loss"], found["logits"]), (expected.loss, expected.logits))
        assert found["loss_divisor"] == 4 + 2 + 3
        assert len(next(pipeline.map([TALKS]))["model"]["logits"]) == len(TALKS)


def test_it_feeds_a_model_that_takes_no_such_labels(tiny):
    modules = hf("chat", "Chat", tiny[0]), hf("model", "Model", tiny[0], task="base")
    with running(*modules, {"name": "y", "type": "hf.Pool"}, inputs=MESSAGES) as pipeline:
        together, alone = (pipeline(messages=rows)["y"] for rows in (TALKS, TALKS[2]))
    assert_close(together[2:], alone)


def test_it_feeds_generate(tiny):
    folder, model = tiny
    questions = [row[:-1] for row in TALKS[:2]]
    modules = hf("chat", "Chat", folder), hf("new", "Generate", folder, max_new_tokens=4)
    with running(*modules, hf("text", "Decode", folder), inputs=MESSAGES) as pipeline:
        found = pipeline(messages=questions)["text"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for question, text in zip(questions, found, strict=True):
        ids = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        new = model.generate(torch.tensor([ids]), max_new_tokens=4)[0, len(ids) :]
        assert text == tokenizer.decode(new, skip_special_tokens=True)


def test_a_job_groups_conversations_by_length_and_names_a_bad_one(tiny, tmp_path):
    folder, data = tiny[0], tmp_path / "questions.jsonl"
    rows = [talk(" ".join(WORDS[4 + n % 5 : 10 + n % 11])) for n in range(140)]
    modules = hf("chat", "Chat", folder), hf("new", "Generate", folder, max_new_tokens=2)
    with running(*modules, hf("text", "Decode", folder), inputs=MESSAGES) as pipeline:
        data.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
        run_job(pipeline, data, tmp_path / "out.jsonl")
        found = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        assert [row["text"] for row in found] == pipeline(messages=rows)["text"]
        assert pipeline.plan.notes == ()  # so the rows did run together
        data.write_text("".join(json.dumps(row) + "\n" for row in [*rows[:2], talk("a " * 40)]))
        with pytest.raises(ModuleError, match=r"line 3: .* the conversation has 45 tokens"):
            run_job(pipeline, data, tmp_path / "bad.jsonl")


def test_a_bad_conversation_names_its_row(tiny):
    modules = hf("chat", "Chat", tiny[0], max_length=20), hf("model", "Model", tiny[0])
    calls = [{"role": "assistant", "tool_calls": [{"id": "1"}]}]
    faults = {
        "has 21 tokens, more than a max_length of 20": talk("a", " ".join(WORDS[4:18])),
        "has 2,0.. characters": talk("a", "b" * 2000),
        "has nothing to learn from": talk("a"),
        "has tool_calls": talk("a") + calls,
    }
    with running(*modules, inputs=MESSAGES, loss="model.loss", optimizer="SGD") as pipeline:
        for (fault, row), parts in itertools.product(faults.items(), (1, 3)):
            with pytest.raises(ModuleError, match=f"conversation in row 2 {fault}"):
                pipeline.train_step({"messages": [*TALKS[:2], row]}, parts)
        assert pipeline.step == 0
    with pytest.raises(ModuleError, match="more than the model's 32 tokens"):
        Chat(str(tiny[0]))([talk("a " * 40)])


def test_wrong_wiring_is_refused(tiny, tmp_path):
    with pytest.raises(SpecError, match=r"give it to an hf\.Chat"):
        hetero.plan(spec_of(hf("model", "Model", tiny[0]), inputs=MESSAGES))
    with pytest.raises(SpecError, match="write messages"):
        hetero.plan(spec_of(hf("chat", "Chat", tiny[0])))
    save(tmp_path, "LlamaForCausalLM")
    with pytest.raises(SpecError, match="has no chat template"):
        Chat(str(tmp_path))


def test_tools_are_shown_from_the_first_message_or_from_their_column(tmp_path):
    template = "{% if tools %}s {% endif %}{# tool_calls #}" + CHAT["chat_template"]
    save(tmp_path, "LlamaForCausalLM", {"chat_template": template})
    tools, call = [{"type": "function", "function": {"name": "c"}}], {"function": {"name": "c"}}
    asking, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    shown = Chat(str(tmp_path))([[asking | {"tools": tools}, answer]])
    assert shown["input_ids"][0, 0] == WORDS.index("s")
    assert shown["labels"][shown["labels"] >= 0].tolist() == [
        WORDS.index("b"),
        WORDS.index("<end>"),
    ]
    modules = hf("chat", "Chat", tmp_path), hf("model", "Model", tmp_path)
    spec = load_spec(spec_of(*modules, inputs=MESSAGES, loss="model.loss"))

    def read(name):
        return TrainingData(spec, spec.loss, tmp_path / name, TableOptions(), 1e9).whole["messages"]

    def write_lines(*rows):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    calling = answer | {"tool_calls": [call]}
    rows = [{"messages": [asking, answer]}, {"messages": [asking, calling], "tools": tools}]
    write_lines(*rows)
    table = pandas.DataFrame([row | {"tools": row.get("tools")} for row in rows])
    table.to_parquet(tmp_path / "rows.parquet")
    table.to_csv(tmp_path / "rows.csv", index=False)
    for name in ("rows.jsonl", "rows.parquet", "rows.csv"):
        assert read(name) == [[asking, answer], [asking | {"tools": tools}, calling]]
    write_lines(rows[0], rows[1] | {"tools": ["hammer"]})
    with pytest.raises(InputError, match=r"line 2, .*'hammer'.* or rename that column"):
        read("rows.jsonl")
    write_lines({"messages": [asking | {"tools": [{}]}, answer], "tools": tools})
    with pytest.raises(InputError, match=r"line 1, .* other 'tools' in its first message"):
        read("rows.jsonl")


def test_a_conversation_with_tools_takes_the_template_for_them(tmp_path):
    templates = {"default": CHAT["chat_template"], "tool_use": "s " + CHAT["chat_template"]}
    save(tmp_path, "LlamaForCausalLM", {"chat_template": templates})
    chat, (asking, answer) = Chat(str(tmp_path)), talk("a", "b")
    for tools in (None, [{"type": "function", "function": {"name": "c"}}]):
        plain = chat.tokenizer.apply_chat_template([asking, answer], tools=tools)["input_ids"]
        assert chat([[asking | {"tools": tools}, answer]])["input_ids"][0].tolist() == plain
        assert (plain[0] == WORDS.index("s")) == bool(tools)
