"""Folders as Spark, pandas and people lay them out, and an output that is a folder of parts."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from hetero.data.results import parquet
from hetero.jobs import run_job

ECHO = "inputs: {x: %s}\nmodules: [{name: y, type: Identity}]"


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), name)
        else:
            Path(name).write_text(content)


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_partitions_are_columns_and_a_writers_leftovers_are_not_rows(command):
    table = pa.table({"a": [1.5, 2.5, 3.5], "day": [1, 2, 2], "place": ["n/e", "n/e", None]})
    pq.write_to_dataset(table, "d", partition_cols=["day", "place"])
    write({"s.yaml": ECHO % "{columns: [a, day]}", "d/_temporary/0/p.parquet": {"a": [9.0]}})
    command("run s.yaml --data d --output o.jsonl --keep place")
    expected = pyarrow.dataset.dataset("d", partitioning="hive").to_table().to_pylist()
    assert lines("o.jsonl") == [{"place": e["place"], "y": [e["a"], e["day"]]} for e in expected]


def test_a_delta_table_is_refused_by_name(command):
    write({"s.yaml": ECHO % "{}", "d/p.parquet": {"x": [1.0]}, "d/_delta_log/0.json": "{}"})
    assert "a Delta table" in command("run s.yaml --data d").stderr


@pytest.mark.parametrize("declared", ["{shape: [-1, 3]}", "{columns: 'a:c'}"])
def test_columns_are_matched_by_name_in_every_file(command, declared):
    write({"s.yaml": ECHO % declared, "d/1.csv": "a,b,c\n1,2,3", "d/2.csv": "c,a,b\n6,4,5"})
    assert command("run s.yaml --data d").result["outputs"]["y"] == [[1, 2, 3], [4, 5, 6]]


def test_a_key_that_first_appears_late_is_a_column(command):
    rows = [{"a": 1, "c": 3}] * 5000 + [{"a": 1, "b": 2, "c": 3}]
    write({"s.yaml": ECHO % "{columns: 'a:c', missing: 0}"})
    write({"d.jsonl": "\n".join(map(json.dumps, rows))})
    command("run s.yaml --data d.jsonl --output o.jsonl")
    assert [each["y"] for each in lines("o.jsonl")[-2:]] == [[1, 0, 3], [1, 2, 3]]


def test_each_file_has_its_folders_name_as_a_column(command):
    spec = """
    inputs: {file: {dtype: bytes}, label: {classes: [cat, dog], columns: folder}}
    modules: [{name: bytes, type: Identity, inputs: file}, {name: y, type: Identity, inputs: label}]
    outputs: [bytes, y]
    """
    write({"s.yaml": spec, "d/dog/1.jpg": "a", "d/cat/2.jpg": "b"})
    done = command("run s.yaml --data d --output o.parquet --keep folder")
    assert done.status == 0, done.stderr
    assert pq.read_table("o.parquet").to_pylist() == [
        {"path": "cat/2.jpg", "folder": "cat", "bytes": b"b", "y": 0},
        {"path": "dog/1.jpg", "folder": "dog", "bytes": b"a", "y": 1},
    ]


def test_parts_sort_in_the_order_of_the_data_and_replace_only_parts(command, monkeypatch):
    monkeypatch.setattr(run_job, "_CHUNK_BYTES", 200)
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 1)
    monkeypatch.setattr(parquet, "_PART_BYTES", 1)
    write({"s.yaml": ECHO % "{}", "d.parquet": {"x": list(range(300))}})
    assert command("run s.yaml --data d.parquet --output o/").status == 0
    parts = sorted(Path("o").iterdir())
    assert len(parts) > 10
    assert [y for each in parts for y in pq.read_table(each)["y"].to_pylist()] == list(range(300))
    write({"d.parquet": {"x": [7]}})
    command("run s.yaml --data d.parquet --output o/")
    assert pq.read_table("o").to_pylist() == [{"y": 7}]
    write({"o/notes.txt": "mine"})
    assert "holds 'notes.txt'" in command("run s.yaml --data d.parquet --output o/").stderr
    assert len(list(Path("o").iterdir())) == 2


def test_kept_columns_that_are_too_large_to_hold_are_read_again(command, monkeypatch):
    monkeypatch.setattr(run_job, "_MOST_KEPT_BYTES", 7)
    write({"s.yaml": ECHO % "{}", "d/1.csv": "id,x\na,1", "d/2.csv": "id,x\nlonger,2"})
    command("run s.yaml --data d --output o.jsonl --keep id")
    assert lines("o.jsonl") == [{"id": "a", "y": 1}, {"id": "longer", "y": 2}]


def test_empty_lists_in_several_columns_are_read(command):
    write({"s.yaml": ECHO % "{columns: [a, b]}", "d.parquet": {"a": [[]], "b": [[]]}})
    assert command("run s.yaml --data d.parquet").result["outputs"]["y"] == [[[], []]]


def test_half_an_emoji_costs_only_its_row(command):
    write({"s.yaml": ECHO % "{dtype: string}", "d.jsonl": '{"x":"a"}\n{"x":"\\ud83d"}\n{"x":"c"}'})
    assert "line 2, key 'x'" in command("run s.yaml --data d.jsonl --output o.jsonl").stderr
    command("run s.yaml --data d.jsonl --output o.jsonl --on-error skip")
    assert lines("o.jsonl") == [{"y": "a"}, {"y": "c"}]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_bad_cell_far_into_a_table_is_named_and_costs_only_its_row(command, suffix):
    cells = [*range(60_000)]
    cells[51_234] = None if suffix == "parquet" else "oops"
    text = "id,x\n" + "".join(f"{row},{cell}\n" for row, cell in enumerate(cells))
    write(
        {"s.yaml": ECHO % "{columns: x}", f"d.{suffix}": text if suffix == "csv" else {"x": cells}}
    )
    line = f"run s.yaml --data d.{suffix} --output o.parquet --batch-size 4096"
    place = "row 51236, column 'x'" if suffix == "csv" else "row 51235, key 'x'"
    assert f"d.{suffix}, {place}" in command(line).stderr
    assert command(f"{line} --on-error skip").result["skipped"] == 1
    assert pq.read_table("o.parquet")["y"].to_pylist() == cells[:51_234] + cells[51_235:]


def test_a_kept_timestamp_of_sparks_is_as_it_was_saved(command):
    last = pa.array(["9999-12-31"]).cast(pa.timestamp("us"))
    table = pa.table({"x": [1.0], "until": last})
    pq.write_table(table, "d.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    write({"s.yaml": ECHO % "{}"})
    command("run s.yaml --data d.parquet --output o.jsonl --keep until")
    assert lines("o.jsonl") == [{"until": "9999-12-31T00:00:00", "y": 1}]


@pytest.mark.parametrize("flags", ["", "--parallel 1 --in-process"])
def test_an_empty_file_among_others_has_no_rows(command, flags):
    empty = {"0.csv": "", "1.csv": "a,b\n", "2.jsonl": "", "3.json": "[]", "6.csv": "\n"}
    full = {"4.csv": "a,b\n1,2\n", "5.jsonl": '{"b": 4, "a": 3}', "7.csv": "b,a\n6,5\n"}
    write({f"d/{name}": text for name, text in (empty | full).items()})
    write({f"none/{name}": text for name, text in empty.items()})
    write({"s.yaml": ECHO % "{columns: [a, b]}"})
    done = command(f"run s.yaml --data d --output o/ {flags}")
    assert done.status == 0, done.stderr
    assert pq.read_table("o")["y"].to_pylist() == [[1, 2], [3, 4], [5, 6]]
    refused = command(f"run s.yaml --data none --output p/ {flags}")
    assert refused.status == 2 and "none: there are no rows" in refused.stderr


TAGS = "{dtype: string, ragged: true}"
CUBES = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8.0).reshape(2, 2, 2))


@pytest.mark.parametrize(
    ("declared", "column", "expected"),
    [
        (TAGS, ["['AC|DC']", "[np.str_('b'), np.str_('c')]"], [["AC|DC"], ["b", "c"]]),
        (TAGS, ["('d', 'e')", "[a]|(b)"], [["d", "e"], ["[a]", "(b)"]]),
        ("{ragged: true, missing: 0}", ["[1.0, nan]", "[2. nan]"], [[1, 0], [2, 0]]),
        (TAGS, pa.array([["a"], ["b"]], pa.list_view(pa.string())), [["a"], ["b"]]),
        ("{shape: [-1, 2], missing: 7}", [[1.0, 2.0], None], [[1, 2], [7, 7]]),
        ("{shape: [-1, 2, 2]}", CUBES, CUBES.to_numpy_ndarray().tolist()),
        (TAGS, ["['a']", "['b', Tag('c')]"], "row 2, key 'x': .* items cannot be read"),
        ("{shape: [-1, 2]}", [[1.0, 2.0], None], "row 2, key 'x': it is null"),
    ],
)
def test_lists_are_read_as_saved_or_refused(command, declared, column, expected):
    write({"s.yaml": ECHO % declared, "d.parquet": {"x": column}})
    done = command("run s.yaml --data d.parquet --output o.jsonl")
    if isinstance(expected, str):
        assert done.status == 2 and re.search(expected, done.stderr), done.stderr
    else:
        assert [line["y"] for line in lines("o.jsonl")] == expected


def test_kept_nanoseconds_are_iso_and_true_does_not_become_a_number(command):
    when = pa.array([1_577_934_000_000_000_001], pa.timestamp("ns"))
    write({"s.yaml": ECHO % "{}", "d.parquet": {"x": [1.0], "k": when}})
    command("run s.yaml --data d.parquet --output o.jsonl --keep k")
    assert lines("o.jsonl")[0]["k"] == "2020-01-02T03:00:00.000000001"
    write({"d.jsonl": '{"x": 1, "k": 1.5}\n{"x": 2, "k": true}'})
    refused = command("run s.yaml --data d.jsonl --output o.parquet --keep k")
    assert refused.status == 2 and "numbers beside true or false" in refused.stderr
