"""Conversations read alike from every file that people save them in."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hetero.data import conform, read_data
from hetero.data.padding import guess_lengths
from hetero.errors import InputError, SpecError
from hetero.spec import load_spec

SPEC = load_spec(
    {"inputs": {"messages": {"dtype": "messages"}}, "modules": [{"name": "y", "type": "Identity"}]}
)


def call(arguments):
    function = {"name": "f", "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": function}]}


HELLO = {"role": "user", "content": 'Say "hi",\nthen: go 🙂'}
ROWS = [
    [HELLO, {"role": "assistant", "content": "Hi", "name": "bot"}],
    [HELLO, call({"city": "Oslo"}), {"role": "tool", "content": "cold", "tool_call_id": "1"}],
    [HELLO, call({"days": 3})],
]
RECORDS = [{"id": number, "messages": row} for number, row in enumerate(ROWS)]
AS_TEXTS = {"id": range(3), "messages": list(map(json.dumps, ROWS))}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


WRITERS = {
    "records.jsonl": lambda path: path.write_text(lines(RECORDS)),
    "bare.jsonl": lambda path: path.write_text(lines(ROWS)),
    "records.json": lambda path: path.write_text(json.dumps(RECORDS, indent=1)),
    "bare.json": lambda path: path.write_text(json.dumps(ROWS)),
    "request.json": lambda path: path.write_text(json.dumps({"inputs": {"messages": ROWS}})),
    "structs.parquet": lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path),
    "texts.parquet": lambda path: pd.DataFrame(AS_TEXTS).to_parquet(path),
    "texts.csv": lambda path: pd.DataFrame(AS_TEXTS).to_csv(path),
    "printed.csv": lambda path: pd.DataFrame(RECORDS).to_csv(path, index=False),
}


def read(path):
    return read_data(path, SPEC, ["messages"])["messages"]


def conformed(value):
    return conform("messages", SPEC.inputs["messages"], value)


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_gives_the_same(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == ROWS


def test_other_spellings_of_a_message():
    parts = [{"type": "text", "text": text} for text in HELLO["content"].split("\n")]
    written = [
        {"role": "developer", "content": "Be brief", "tool_calls": []},
        {"role": "user", "content": parts, "name": None},
        call('{"days": 3}') | {"content": None},
        {"from": "gpt", "value": "Hi"},
    ]
    expected = [{"role": "system", "content": "Be brief"}, *ROWS[2]]
    assert conformed(written) == [[*expected, {"role": "assistant", "content": "Hi"}]]
    assert conformed(pa.Table.from_pylist(RECORDS[:1]).to_pandas()["messages"]) == ROWS[:1]
    short, long = guess_lengths({"messages": [ROWS[2], ROWS[1]]})
    assert short < long


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ([HELLO, {"role": "asistant", "content": "x"}], "message 2 .* did you mean 'assistant'"),
        ([{"role": ["user"], "content": "x"}], "unknown role"),
        ([{"content": "x"}], "has no role"),
        ([{"role": "user"}], "has no content"),
        ([{"role": "user", "content": 4}], "give a text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ([HELLO | {"weight": 2}], "give 0 or 1"),
        ([HELLO | {"tool_calls": [1]}], "list of objects"),
        (["hello"], "message 1 is 'hello'"),
        ([], "has 0 messages"),
        ([HELLO] * 3000, "3,000 messages"),
        ("hello", "is not a conversation"),
        (HELLO, "is not a conversation"),
        (None, "is not a conversation"),
    ],
)
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_bad_conversation_names_its_line(tmp_path, row, fault, is_bare):
    path = tmp_path / "talks.jsonl"
    path.write_text(lines([*ROWS, row] if is_bare else [*RECORDS, {"messages": row}]))
    with pytest.raises(InputError, match=f"line 4.*{fault}"):
        read(path)


def test_a_conversation_is_neither_ragged_nor_missing():
    with pytest.raises(SpecError, match="one conversation a row"):
        load_spec(SPEC.model_dump() | {"inputs": {"messages": {"dtype": "messages", "missing": 0}}})
