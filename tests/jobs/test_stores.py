"""Data, weights and outputs in an S3 on loopback."""

import io
import json
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from moto import settings
from safetensors.torch import save

from tests.jobs.support import SECRET, contents, keys_in
from tests.server import free_port

SPEC = """
inputs: {x: {shape: [-1, 1], columns: [x]}}
modules: [{name: y, type: "steps:Model"}, {name: cost, type: L1Cost}]
outputs: [y]
loss: cost
optimizer: SGD
"""
STEPS = """import os, torch
class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1, bias=False)
    def forward(self, x):
        if x.max() >= 12 and os.path.exists("meanwhile"):
            exec(open("meanwhile").read())
        return super().forward(x)
"""
RUN = "run s.yaml --weights s3://bucket/w.safetensors --batch-size 4 --keep x"


@pytest.fixture
def s3(bucket, command):
    Path("s.yaml").write_text(SPEC)
    Path("steps.py").write_text(STEPS)
    client = bucket
    pq.write_table(pa.table({"x": list(range(10, 20))}), parquet := io.BytesIO())
    objects = {
        "w.safetensors": save({"y.weight": torch.tensor([[2.0]])}),
        "data/day=1/a.csv": "x\n" + "\n".join(map(str, range(10))),
        "data/day=2/b.parquet": parquet.getvalue(),
        "data/_SUCCESS": "",
    }
    for key, body in objects.items():
        client.put_object(Bucket="bucket", Key=key, Body=body)
    return client


def scores(client, key):
    return [json.loads(line)["y"][0] for line in contents(client, key).splitlines()]


def test_a_job_reads_and_writes_a_store(s3, command):
    done = command(f"{RUN} --data s3://bucket/data --output s3://bucket/out.jsonl")
    assert done.result["rows"] == 20
    assert scores(s3, "out.jsonl") == list(range(0, 40, 2))
    assert not list(Path("cache").rglob("*.sqlite"))


def test_a_glob_goes_into_a_folder_of_parts_with_its_partitions(s3, command):
    done = command(f"{RUN},day --data s3://bucket/data/*/*.parquet --output s3://bucket/out/")
    assert done.status == 0, done.stderr
    (key,) = keys_in(s3, "out/")
    rows = pq.read_table(io.BytesIO(contents(s3, key))).to_pylist()
    assert rows == [{"x": x, "day": 2, "y": [2 * x]} for x in range(10, 20)]


def test_training_and_validation_read_a_store(s3, command):
    data = "--data s3://bucket/data --validation s3://bucket/data/day=1/a.csv"
    done = command(f"train s.yaml {data} --weights s3://bucket/w.safetensors")
    assert done.result["loss"] == 2 * sum(range(20))
    assert done.result["validation"]["loss"] == pytest.approx((2 - 0.190) * sum(range(10)))


@pytest.mark.parametrize("flags", ["--data s3://{}/d.csv", "--data d.csv --output s3://{}/o.csv"])
@pytest.mark.parametrize("fault", ["bucket", "address", "key"])
def test_a_store_that_fails_is_named_soon_and_with_no_secret(
    s3, command, monkeypatch, flags, fault
):
    Path("d.csv").write_text("x\n1\n")
    if fault == "address":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    elif fault == "key":
        monkeypatch.setattr(settings, "INITIAL_NO_AUTH_ACTION_COUNT", 0)
    bucket, started = "absent" if fault == "bucket" else "bucket", time.monotonic()
    done = command(f"run s.yaml {flags.format(bucket)}")
    assert done.status == 2 and time.monotonic() - started < 30
    assert f"s3://{bucket}" in done.stderr and SECRET not in done.stderr
    assert ("no bucket 'absent'" if fault == "bucket" else "your key") in done.stderr


def test_a_job_whose_store_failed_goes_on(s3, command):
    Path("d.csv").write_text("x\n" + "\n".join(map(str, range(20))))
    s3.create_bucket(Bucket="results")
    Path("meanwhile").write_text(
        "import boto3; boto3.client('s3').delete_bucket(Bucket='results'); os.remove('meanwhile')"
    )
    line = f"{RUN} --data d.csv --output s3://results/out.jsonl"
    assert "s3://results/out.jsonl: cannot be written" in command(line).stderr
    s3.create_bucket(Bucket="results")
    assert command(line).result == {"rows": 20, "skipped": 0, "resumed_from": 20}
    assert s3.get_object(Bucket="results", Key="out.jsonl")["Body"].read().count(b"\n") == 20


def test_an_object_that_changes_under_a_job_gives_no_output(s3, command):
    Path("meanwhile").write_text(
        "import boto3\n"
        "boto3.client('s3').put_object(Bucket='bucket', Key='data/day=1/a.csv', Body='x\\n1')"
    )
    done = command(f"{RUN} --data s3://bucket/data --output s3://bucket/out.jsonl")
    assert "changed while it was in use" in done.stderr and not keys_in(s3, "out")


def test_a_url_with_a_password_is_refused_without_repeating_it(command):
    Path("s.yaml").write_text(SPEC.replace('"steps:Model"', "ReLU"))
    for url in (f"s3://key:{SECRET}@bucket/d.csv", f"ftp://key:{SECRET}@host/d.csv"):
        done = command(f"run s.yaml --data {url}")
        assert done.status == 2 and SECRET not in done.stderr


def test_another_jobs_parts_below_the_output_are_not_replaced(s3, command):
    assert (
        command(f"{RUN} --data s3://bucket/data/day=1 --output s3://bucket/out/day=1/").status == 0
    )
    before = keys_in(s3, "out/")
    refused = command(f"{RUN} --data s3://bucket/data/day=1 --output s3://bucket/out/")
    assert refused.status == 2 and "holds 'day=1/part-000000.parquet'" in refused.stderr
    assert keys_in(s3, "out/") == before
