"""Jobs on one real pipeline, whose outputs each test chooses."""

import csv
import datetime
import gzip
import json
import random
import sqlite3
from itertools import count
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import hetero
from hetero.data import TableOptions
from hetero.data.reading.pieces import Limits
from hetero.errors import (
    CheckpointError,
    ConflictError,
    ConversionError,
    InputError,
    ModuleError,
    SpecError,
    TooLargeError,
    UnreadableError,
)
from hetero.jobs import run_data
from hetero.jobs.job_output import JobOutput
from hetero.jobs.run_in_memory import RunInMemory
from hetero.jobs.run_job import JobOptions, RunJob
from hetero.spec import load_spec
from tests.jobs.rows import run_job, spec_of

EVERY_OUTPUT = ("m.score", "m.loud", "m", "size", "echo", "centred", "total", "cost")


@pytest.fixture(scope="module")
def shared(ray_cluster):
    with hetero.Pipeline(spec_of(EVERY_OUTPUT)) as pipeline:
        yield pipeline


@pytest.fixture
def giving(shared, monkeypatch):
    """Starting a worker takes seconds, so the same one is only asked for other outputs."""

    def giving(*outputs):
        monkeypatch.setattr(shared, "spec", load_spec(spec_of(outputs)))
        return shared

    monkeypatch.setattr(run_data, "window_for", lambda size: Limits(16, 1 << 20))
    return giving


@pytest.fixture
def pipeline(giving):
    return giving("m.score", "m.loud")


def records(rows=50):
    generator = random.Random(0)
    words = ["a", "né", "two words", 'a "quote"', "line\nbreak", "x, y", "你好"]
    return [
        {
            "id": f"{number:03}",
            "text": " ".join(generator.choices(words, k=generator.randint(1, 9))),
            "a": number / 4,
            "b": -number,
        }
        for number in range(rows)
    ]


def save(path, rows, **options):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
        return path
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "wt", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        if ".jsonl" in path.name:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        elif path.suffix == ".json":
            json.dump(rows, file)
        else:
            writer = csv.DictWriter(file, list(rows[0]), **options)
            writer.writeheader()
            writer.writerows(rows)
    return path


def load(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def assert_is_for(pipeline, output, rows):
    weights, found = pipeline.state_dict(), load(output)
    assert [(each["id"], each["m.loud"]) for each in found] == [
        (row["id"], row["text"].upper()) for row in rows
    ]
    x = torch.tensor([[row["a"], row["b"]] for row in rows])
    expected = torch.nn.functional.linear(x, weights["m.weight"], weights["m.bias"])[:, 0]
    expected += torch.tensor([len(row["text"]) for row in rows])
    torch.testing.assert_close(torch.tensor([float(each["m.score"]) for each in found]), expected)


@pytest.mark.parametrize("output", ["out.parquet", "out.jsonl", "out.csv"])
@pytest.mark.parametrize("data", ["in.csv", "in.csv.gz", "in.jsonl.gz", "in.json", "in.parquet"])
def test_each_row_comes_out_once_and_in_order(pipeline, tmp_path, data, output):
    summary = run_job(pipeline, save(tmp_path / data, records()), tmp_path / output, ["id"])
    assert summary == {"rows": 50, "skipped": 0, "resumed_from": 0}
    assert_is_for(pipeline, tmp_path / output, records())
    assert {path.name for path in tmp_path.iterdir()} == {data, output}


@pytest.mark.parametrize("pattern", ["parts", "parts/*", "par?s/**/*.*"])
def test_tables_in_a_folder_are_read_in_name_order_as_one(pipeline, tmp_path, pattern):
    rows, folder = records(), tmp_path / "parts"
    folder.mkdir()
    save(folder / "c.csv", rows[30:], delimiter=";", encoding="utf-16")
    save(folder / "a.parquet", rows[:9]), save(folder / "b.jsonl", rows[9:30])
    for litter in (".DS_Store", "._a.parquet", "_SUCCESS", "README.md"):
        (folder / litter).write_text("?")
    for _ in range(2):  # the second must not read the output of the first
        run_job(pipeline, tmp_path / pattern, folder / "out.csv", ["id"])
        assert_is_for(pipeline, folder / "out.csv", rows)


def test_a_decimal_mark_is_told_by_the_whole_file(pipeline, tmp_path):
    rows = [row | {"a": 1.25} for row in records()[:-1]] + [records()[-1] | {"a": 0.5}]
    written = [row | {"a": "1,250" if row["a"] > 1 else "0,5"} for row in rows]
    run_job(
        pipeline, save(tmp_path / "in.csv", written, delimiter=";"), tmp_path / "o.jsonl", ["id"]
    )
    assert_is_for(pipeline, tmp_path / "o.jsonl", rows)


def test_rows_of_like_length_share_a_batch(pipeline, tmp_path):
    rows = [row | {"text": "word " * (1 + at % 4 * 20)} for at, row in enumerate(records(32))]
    with mock.patch.object(pipeline, "submit", wraps=pipeline.submit) as submit:
        run_job(pipeline, save(tmp_path / "in.csv", rows), tmp_path / "out.csv", ["id"])
    batches = [call.args[0]["text"] for call in submit.call_args_list]
    assert all(len(texts) == 4 and len(set(texts)) == 1 for texts in batches)
    assert_is_for(pipeline, tmp_path / "out.csv", rows)


def test_kept_columns_keep_their_types_and_an_output_its_structure(giving, tmp_path):
    day = datetime.date(2026, 1, 2)
    table = pa.Table.from_pylist([row | {"day": day} for row in records(20)])
    table = table.append_column("small", pa.array([None] * 19 + [7], pa.int8()))
    pq.write_table(table, tmp_path / "in.parquet")
    for name in ("out.parquet", "out.jsonl"):
        run_job(giving("m"), tmp_path / "in.parquet", tmp_path / name, ["day", "small"])
    found = pq.read_table(tmp_path / "out.parquet")
    assert found.select(["day", "small"]) == table.select(["day", "small"])
    assert found.schema.field("m").type.field("score").type == pa.float32()
    assert load(tmp_path / "out.jsonl")[-1] == found.to_pylist()[-1] | {"day": "2026-01-02"}


def test_a_kept_value_may_first_appear_late_but_needs_one_parquet_type(pipeline, tmp_path):
    rows = [row | {"note": None if at < 40 else 2**60 + 1} for at, row in enumerate(records())]
    run_job(pipeline, save(tmp_path / "in.jsonl", rows), tmp_path / "out.parquet", ["note"])
    assert [each["note"] for each in load(tmp_path / "out.parquet")] == [r["note"] for r in rows]
    rows[0]["note"] = "text"
    with pytest.raises(ConversionError, match="one Parquet type"):
        run_job(pipeline, save(tmp_path / "in.jsonl", rows), tmp_path / "out.parquet", ["note"])


def test_a_generated_text_cannot_be_a_formula(pipeline, tmp_path):
    texts = ["=1+1", "+1", "-1", "@a", "\t=1", " =1", "a;=1", "fine"]
    rows = [row | {"text": text} for row, text in zip(records(), texts, strict=False)]
    run_job(pipeline, save(tmp_path / "in.jsonl", rows), tmp_path / "out.csv", ["b"])
    found = load(tmp_path / "out.csv")
    assert [each["m.loud"][0] for each in found] == [*"''''''AF"]
    assert found[1]["b"] == "-1" and '"A;=1"' in (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_a_bad_row_is_named_or_else_skipped_alone(pipeline, tmp_path, name):
    rows, data, output = records(), tmp_path / name, tmp_path / "out.jsonl"
    rows = [row | {"text": "plain"} for row in rows]
    rows[0]["text"] = rows[33]["text"] = "poison"
    rows[20]["a"] = "many"
    lines = save(data, rows).read_text().splitlines(keepends=True)
    lines[-2] = "not,a row\n"
    data.write_text("".join(lines))
    first = "row 2" if name == "in.csv" else "line 1"
    with pytest.raises(ModuleError, match=rf"{name}, {first}: .*poison.*--on-error skip"):
        run_job(pipeline, data, output, ["id"])
    assert not output.exists()
    summary = run_job(pipeline, data, output, ["id"], skip=True)
    assert (summary["rows"], summary["skipped"]) == (46, 4)
    errors = load(tmp_path / "out.jsonl.errors.jsonl")
    assert [each["row"] for each in errors] == [0, 20, 33, 48]
    assert all(name in each["error"] for each in errors) and "'many'" in errors[1]["error"]
    assert_is_for(pipeline, output, [r for at, r in enumerate(rows) if at not in (0, 20, 33, 48)])


def test_mended_data_starts_again_and_leaves_no_old_errors(pipeline, tmp_path):
    rows, data, output = records(), tmp_path / "in.csv", tmp_path / "out.csv"
    bad = [*rows[:-1], rows[-1] | {"a": ""}]
    run_job(pipeline, save(data, bad), output, ["id"], skip=True)
    with pytest.raises(InputError, match=r"in\.csv, row 51, column 'a'"):
        run_job(pipeline, data, output, ["id"])
    assert run_job(pipeline, save(data, rows), output, ["id"])["resumed_from"] == 0
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", "out.csv"}


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
def test_a_job_whose_every_row_is_bad_writes_only_its_columns(pipeline, tmp_path, output):
    rows = [row | {"text": "poison"} for row in records(3)]
    summary = run_job(pipeline, save(tmp_path / "in.csv", rows), tmp_path / output, ["id"], True)
    assert (summary["rows"], summary["skipped"]) == (0, 3) and load(tmp_path / output) == []


def test_files_come_from_a_folder_a_path_or_a_binary_column(giving, tmp_path):
    pipeline, folder, output = giving("size", "echo"), tmp_path / "files", tmp_path / "out.parquet"
    contents = {"a.bin": b"\xff\0", "b/c.jpg": b"", "b/d é.wav": b"x" * 5000}
    (folder / "b").mkdir(parents=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    expected = [{"size": len(each), "echo": each} for each in contents.values()]
    run_job(pipeline, folder, output)
    assert load(output) == [{"path": p} | e for p, e in zip(contents, expected, strict=True)]
    tables = {
        "paths.csv": [f"files/{name}" for name in contents],
        "binary.parquet": contents.values(),
        "hub.parquet": [
            {"bytes": each or None, "path": "files/b/c.jpg"} for each in contents.values()
        ],
    }
    for name, cells in tables.items():
        run_job(pipeline, save(tmp_path / name, [{"file": each} for each in cells]), output)
        assert load(output) == expected
    with pytest.raises(InputError, match=r"row 2: input 'file' names 'gone', which cannot be read"):
        run_job(pipeline, save(tmp_path / "gone.csv", [{"file": "gone"}]), output)


def test_rows_that_affect_one_another_run_alone(giving, tmp_path):
    pipeline = giving("centred")
    run_job(pipeline, save(tmp_path / "in.csv", records(9)), tmp_path / "out.parquet")
    assert load(tmp_path / "out.parquet") == [{"centred": [0, 0]}] * 9
    assert any("'centred' run alone" in note for note in pipeline.plan.notes)


def test_an_output_without_rows_is_refused(giving, tmp_path):
    data, output = save(tmp_path / "in.csv", records(9)), tmp_path / "out.csv"
    with pytest.raises(SpecError, match="'cost' does not have a row for each row"):
        RunJob(
            giving("cost").spec, JobOptions(data, JobOutput(output), 4, (), True, TableOptions())
        )
    with pytest.raises(SpecError, match="'total' does not have a row for each row"):
        run_job(giving("total"), data, output, skip=True)
    assert list(tmp_path.iterdir()) == [data]


def test_what_cannot_work_is_refused_before_any_is_done(pipeline, tmp_path):
    data, output = save(tmp_path / "in.csv", records()), tmp_path / "out.csv"
    (tmp_path / "bomb.csv.gz").write_bytes(gzip.compress(b"0" * (80 << 20)))
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(data.read_bytes())[:-20])
    (tmp_path / "cut.parquet").write_bytes(b"PAR1")
    for error, words, arguments in [
        (InputError, "no column 'idd' for --keep; did you mean 'id'", (data, output, ["idd"])),
        (TooLargeError, "over 300 times its size", (tmp_path / "bomb.csv.gz", output)),
        (UnreadableError, "not a whole gzip", (tmp_path / "cut.csv.gz", output)),
        (UnreadableError, "not a whole Parquet", (tmp_path / "cut.parquet", output)),
        (UnreadableError, "no file there", (tmp_path / "*.jsonl", output)),
    ]:
        with pytest.raises(error, match=words):
            run_job(pipeline, *arguments, after_batch=pytest.fail)


def test_batches_without_a_job_give_what_one_batch_does(pipeline, tmp_path):
    rows = records()
    run = RunInMemory(pipeline.spec, save(tmp_path / "in.csv", rows), None, 4, TableOptions())
    inputs = {"text": [row["text"] for row in rows], "x": [[row["a"], row["b"]] for row in rows]}
    whole = pipeline.submit(inputs, outputs=["m.score", "m.loud"]).result()
    run.compute(pipeline, lambda: None)
    found = run.outputs
    assert found["m.loud"] == whole["m.loud"]
    torch.testing.assert_close(found["m.score"], whole["m.score"])


@pytest.fixture
def interrupted(pipeline, tmp_path):
    """The data and the output of a job that was stopped after five batches."""
    batches = count(1)

    def stop():
        if next(batches) == 5:
            raise KeyboardInterrupt

    data, output = save(tmp_path / "in.csv", records()), tmp_path / "out.csv"
    with pytest.raises(KeyboardInterrupt):
        run_job(pipeline, data, output, ["id"], after_batch=stop)
    assert not output.exists()
    return data, output


def test_a_job_goes_on_with_any_batch_size(pipeline, interrupted):
    summary = run_job(pipeline, *interrupted, ["id"], size=3)
    assert summary == {"rows": 50, "skipped": 0, "resumed_from": 20}
    assert_is_for(pipeline, interrupted[1], records())


def test_other_data_spec_or_weights_are_refused_and_nothing_is_lost(pipeline, giving, interrupted):
    data, weights = interrupted[0], pipeline.state_dict()
    save(data, [*records()[:-1], records()[-1] | {"a": 12.75}])
    with pytest.raises(CheckpointError, match=r"the data changed, and 20 rows .* --restart"):
        run_job(pipeline, *interrupted)
    save(data, records())
    with pytest.raises(CheckpointError, match="the spec's outputs changed"):
        run_job(giving("m.score"), *interrupted)
    pipeline = giving("m.score", "m.loud")
    pipeline.load_state_dict(weights | {"m.bias": weights["m.bias"] + 1})
    with pytest.raises(CheckpointError, match="the weights changed"):
        run_job(pipeline, *interrupted)
    pipeline.load_state_dict(weights)
    assert run_job(pipeline, *interrupted)["resumed_from"] == 20


def test_restart_discards_the_rows(pipeline, interrupted):
    save(interrupted[0], records(9))
    assert run_job(pipeline, *interrupted, restarts=True)["rows"] == 9


def test_a_later_format_and_a_second_job_are_refused(pipeline, interrupted, tmp_path):
    with pytest.raises(ConflictError, match="another job"):
        run_job(pipeline, *interrupted, after_batch=lambda: run_job(pipeline, *interrupted))
    sqlite3.connect(tmp_path / ".out.csv.job/rows.sqlite").execute("PRAGMA user_version = 3")
    with pytest.raises(CheckpointError, match="format version 3"):
        run_job(pipeline, *interrupted)


def test_data_that_changes_under_a_job_gives_no_output(pipeline, tmp_path):
    data, output = save(tmp_path / "in.csv", records(8)), tmp_path / "out.csv"
    with pytest.raises(InputError, match="changed while it was in use"):
        run_job(pipeline, data, output, after_batch=lambda: save(data, records(8)[::-1]))
    assert not output.exists()
