"""`hetero run --parallel`, with a process for each pipeline."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.torch import save
from torch import tensor

from hetero.actors.embedded import quiet_environment, session_folder
from tests import forking
from tests.actors.support import own_environment, run, unsharing
from tests.jobs.gated import ROWS, assert_whole, calls, prepare
from tests.jobs.support import Training, keys_in
from tests.replicas.nodes import HEAD
from tests.server import is_running, wait_until

pytestmark = pytest.mark.slow


def test_each_row_comes_once_after_a_lost_pipeline_and_a_killed_command(tmp_path):
    flags = [*prepare(tmp_path), "--output", f"{tmp_path}/out/"]

    def readers():
        return [found for found in job.descendants() if found.name().startswith("ray::PoolActor")]

    (tmp_path / "gate").write_text("100")
    with Training(*flags, "--parallel", "2", command="run") as job:
        wait_until(lambda: len(list(tmp_path.glob("held-*"))) == 2 or job.process.poll())
        assert len({call.worker for call in calls(tmp_path)}) == 2, job.log
        assert {call.home for call in calls(tmp_path)} == {str(Path.home())}
        readers()[0].kill()
        wait_until(lambda: len(list(tmp_path.glob("held-*"))) == 3 or job.process.poll())
        assert "was lost" in job.log and job.process.poll() is None, job.log
        family = job.descendants()
        os.kill(job.process.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, family)), 60)
    assert not (tmp_path / "out").exists()
    (tmp_path / "gate").unlink()
    (tmp_path / "calls").unlink()
    with Training(*flags, "--parallel", "3", command="run") as job:
        summary = job.summary()
    assert summary == {"rows": ROWS, "skipped": 0, "resumed_from": 100}
    assert min(call.first for call in calls(tmp_path) if call.first.is_integer()) == 100
    assert_whole(tmp_path / "out")
    assert f"{ROWS}/{ROWS} rows" in job.log and "set the pace" in job.log


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_is_told_from_a_failure(tmp_path, stop):
    flags = [*prepare(tmp_path), "--output", f"{tmp_path}/out/", "--parallel", "1"]
    (tmp_path / "gate").write_text("100")
    with Training(*flags, command="run") as job:
        wait_until(lambda: any(tmp_path.glob("held-*")) or job.process.poll())
        family = job.descendants()
        os.kill(job.process.pid, stop)
        assert job.process.wait(60) == 128 + stop and "run the same command" in job.log, job.log
    wait_until(lambda: not any(map(is_running, family)), 60)


def test_pipelines_read_and_write_a_store_with_the_commands_keys(ray_cluster, command, bucket):
    module = {"name": "y", "type": "Linear", "args": {"in_features": 1, "out_features": 1}}
    inputs = {"x": {"shape": [-1, 1], "columns": ["x"]}}
    Path("s.json").write_text(json.dumps({"inputs": inputs, "modules": [module]}))
    weights = save({"y.weight": tensor([[2.0]]), "y.bias": tensor([1.0])})
    bucket.put_object(Bucket="bucket", Key="w.safetensors", Body=weights)
    pq.write_table(pa.table({"x": range(40)}), "d.parquet", row_group_size=10)
    bucket.upload_file("d.parquet", "bucket", "d.parquet")
    urls = "--data s3://bucket/d.parquet --output s3://bucket/o/"
    line = f"run s.json {urls} --weights s3://bucket/w.safetensors"
    refused = command(line, "--parallel 100000")
    assert refused.status == 2 and "the cluster has room for only" in refused.stderr
    assert keys_in(bucket) == ["d.parquet", "w.safetensors"]
    done = command(line, "--parallel 2")
    assert done.status == 0, done.stderr
    found = []
    for key in keys_in(bucket, "o/part"):
        bucket.download_file("bucket", key, "part.parquet")
        found += pq.read_table("part.parquet")["y"].to_pylist()
    assert found == [[2 * x + 1] for x in range(40)]


@pytest.mark.long
def test_a_job_on_several_nodes_outlives_a_cut_link_and_a_lost_node():
    if shutil.which("ip") is None:
        pytest.skip("needs iproute2")
    unshare = unsharing("--net", "--pid", "--mount-proc", "--kill-child")
    with session_folder() as folder:
        cluster = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_ADDRESS": f"{HEAD}:6379"}
        environment = own_environment(**quiet_environment(folder) | forking.FRESH | cluster)
        result = run(*unshare, sys.executable, "-m", "tests.jobs.nodes", env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
