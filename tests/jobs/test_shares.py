"""A job that is divided into shares, here with one pipeline in this process."""

import io
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hetero.errors import PlacementError
from hetero.jobs.placing import Placing
from hetero.scheduler.plan import Node, Resources
from hetero.spec import load_spec
from tests.jobs.support import contents, keys_in
from tests.jobs.test_folders import ECHO, lines, write

SPEC = "inputs: {x: {shape: [-1, 1], columns: [x]}}\nmodules: [{name: y, type: 'steps:Double'}]"
STEPS = """import os, torch
class Double(torch.nn.Module):
    def forward(self, x):
        if os.path.exists("fail") and float(open("fail").read()) in x:
            raise ValueError("not this one")
        return 2 * x
"""
RUN = "run s.yaml --data d --batch-size 4"
EXPECTED = [{"x": x, "y": [2 * x]} for x in range(100)]


@pytest.fixture
def data(command):
    write({"s.yaml": SPEC, "steps.py": STEPS, "d/a.parquet": {"x": list(range(20))}})
    pq.write_table(pa.table({"x": range(20, 80)}), "d/b.parquet", row_group_size=20)
    pq.write_table(pa.table({"x": pa.array([], pa.int64())}), "d/c.parquet")
    write({"d/d.jsonl": "\n".join(json.dumps({"x": x}) for x in range(80, 100))})


def rows_in(folder):
    tables = [pq.read_table(part) for part in sorted(Path(folder).iterdir())]
    return pa.concat_tables(tables).to_pylist()  # which needs one schema


@pytest.mark.parametrize(
    "flags", [("--parallel 1", ""), ("", "--parallel 1"), ("", "--parallel 1", "")], ids=str
)
def test_a_job_goes_on_with_or_without_the_flag_and_with_other_kept_columns(command, data, flags):
    for row, flag in zip([50, 70], flags[:-1], strict=False):
        write({"fail": str(row)})
        stopped = command(f"{RUN} --output o/ {flag}")
        assert f"d/b.parquet, row {row - 19}: " in stopped.stderr and not Path("o").exists()
    Path("fail").unlink()
    done = command(f"{RUN} --output o/ --keep x {flags[-1]}")
    assert done.result == {"rows": 100, "skipped": 0, "resumed_from": row}, done.stderr
    assert rows_in("o") == EXPECTED
    assert sorted(path.name for path in Path("o").iterdir())[-1] == "part-000004.parquet"
    assert not list(Path().glob(".o*"))


def test_other_work_is_refused_and_mended_data_starts_again(command, data):
    line = f"{RUN} --output o/ --parallel 1"
    write({"fail": "50"})
    command(line)
    write({"steps.py": STEPS.replace("2 * x", "3 * x")})
    assert "the code of module 'y' changed, and 50 rows" in command(line).stderr
    assert "--on-error skip" in command(f"{line} --restart").stderr
    pq.write_table(pa.table({"x": [7]}), "d/b.parquet")
    assert command(line).result == {"rows": 41, "skipped": 0, "resumed_from": 0}
    assert rows_in("o")[20] == {"y": [21]}


def test_skipped_rows_have_their_numbers_in_the_whole_data(command, data):
    write({"fail": "65", "d/a.parquet": {"x": pa.array([None] * 20, pa.int64())}})
    done = command(f"{RUN} --output o/ --parallel 1 --on-error skip --keep x")
    assert (done.result["rows"], done.result["skipped"]) == (79, 21)
    assert [line["row"] for line in lines("o.errors.jsonl")] == [*range(20), 65]
    assert rows_in("o") == EXPECTED[20:65] + EXPECTED[66:]


def test_a_row_that_was_stored_twice_counts_once_and_damage_is_named(command, data):
    write({"fail": "50"})
    command(f"{RUN} --output o/ --parallel 1")
    for path in list(Path(".o.job").rglob("*.rows")):
        shutil.copy(path, path.with_stem("again"))
    (damaged := path.with_stem("cut")).write_bytes(path.read_bytes()[:20])
    Path("fail").unlink()
    assert "cut.rows is damaged" in command(f"{RUN} --output o/").stderr
    damaged.unlink()
    assert command(f"{RUN} --output o/ --keep x").result["resumed_from"] == 50
    assert rows_in("o") == EXPECTED


def test_shares_choose_columns_as_the_whole_does_and_have_one_schema(command):
    write({"s.yaml": ECHO % "{columns: 'a:c'}", "d/1.csv": "a,b,c\n1,2,3"})
    write({"d/2.csv": "c,a,b\n6,4,5"})
    command("run s.yaml --data d --output o/ --parallel 1")
    assert rows_in("o") == [{"y": [1, 2, 3]}, {"y": [4, 5, 6]}]
    write({"s.yaml": ECHO % "{}", "e/1.jsonl": '{"x": 1}', "e/2.jsonl": '{"x": 2, "note": "b"}'})
    write({"e/3.jsonl": '{"x": 3, "note": null}'})
    command("run s.yaml --data e --output o/ --parallel 1 --keep note")
    assert [row["note"] for row in rows_in("o")] == [None, "b", None]


def test_a_share_whose_outputs_show_a_narrower_type_is_written_again(command):
    write({"steps.py": "def tag(x):\n    return [None if n < 2 else 'big' for n in x.tolist()]"})
    write({"s.yaml": "inputs: {x: {}}\nmodules: [{name: y, function: 'steps:tag'}]"})
    write({"d/1.parquet": {"x": [1.0]}, "d/2.parquet": {"x": [2.0]}})
    done = command("run s.yaml --data d --output o/ --parallel 1")
    assert done.result["rows"] == 2 and rows_in("o") == [{"y": None}, {"y": "big"}]


def test_a_folder_of_files_is_shared_by_batches(command):
    write({"s.yaml": ECHO % "{dtype: bytes}"} | {f"d/{n}.bin": str(n) for n in range(9)})
    command("run s.yaml --data d --output o/ --parallel 1 --batch-size 3")
    assert rows_in("o") == [{"path": f"{n}.bin", "y": b"%d" % n} for n in range(9)]
    assert len(list(Path("o").iterdir())) == 3


def test_a_job_in_a_store_goes_on_from_another_machine(command, data, bucket):
    bucket.put_object(Bucket="bucket", Key="o/part-000009.parquet", Body="old")
    write({"fail": "50"})
    command(f"{RUN} --output s3://bucket/o/ --parallel 1")
    assert keys_in(bucket, "o/") == ["o/part-000009.parquet"]
    shutil.rmtree("cache")
    Path("fail").unlink()
    assert command(f"{RUN} --output s3://bucket/o/ --keep x").result["resumed_from"] == 50
    keys = [key for key in keys_in(bucket) if key != "o/"]
    assert keys == [f"o/part-00000{number}.parquet" for number in range(5)]
    tables = [pq.read_table(io.BytesIO(contents(bucket, key))) for key in keys]
    assert pa.concat_tables(tables).to_pylist() == EXPECTED


def test_a_job_folder_of_version_1_goes_on(command):
    shutil.copytree(Path(__file__).parent / "shared_version_1", ".", dirs_exist_ok=True)
    done = command("run spec.yaml --data data --output out/ --on-error skip")
    assert done.result == {"rows": 3, "skipped": 1, "resumed_from": 2}
    assert rows_in("out") == [{"y": 1}, {"y": 2}, {"y": 4}]


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("o.parquet --parallel 1", "slash at its end"),
        ("o/ --parallel 2", "--in-process is for one"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(command, data, flags, cure):
    done = command(f"{RUN} --output {flags}")
    assert done.status == 2 and cure in done.stderr


def test_pipelines_are_planned_on_what_the_others_leave():
    module = {"name": "y", "type": "ReLU", "device": "cuda"}
    spec = load_spec({"inputs": {"x": {}}, "modules": [module], "workers": {"cuda": {"gpus": 1}}})
    nodes = Node("head", 64, 0, 64, 0), Node("a", 4, 2, 4, 2), Node("b", 4, 1, 4, 1)
    placing, cluster = Placing(spec, 3, "a cluster:6379"), Resources(nodes, "head")
    assert sorted(node.id for node in placing._homes(cluster, 3)) == ["a", "a", "b"]
    with pytest.raises(PlacementError, match="--parallel 4: the cluster has room for only 3"):
        placing._homes(cluster, 4)
    small = Resources((Node("a", 64, 8, 64, 8, memory=700 << 20),), "a")
    with pytest.raises(PlacementError, match=r"room for only 2 .* of memory"):
        placing._homes(small, 3)
