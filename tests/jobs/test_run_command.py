"""`hetero run` as a job in a process of its own, stopped in each way and resumed."""

import contextlib
import json
import os
import signal
import sqlite3

import psutil
import pytest

from tests.jobs.rows import spec_of
from tests.jobs.support import Training
from tests.server import PATIENCE, wait_until

ROWS = 3000


@pytest.mark.slow
def test_a_job_goes_on_after_ctrl_c_a_full_disk_and_a_kill(tmp_path):
    spec, data, output = tmp_path / "spec.json", tmp_path / "in.csv", tmp_path / "out.jsonl"
    spec.write_text(json.dumps(spec_of(seconds=0.003)))
    lines = (f"{row:05},{'word ' * (row % 7)}end,1,2\n" for row in range(ROWS))
    data.write_text("id,text,a,b\n" + "".join(lines))
    store = tmp_path / ".out.jsonl.job/rows.sqlite"

    def stored():
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(sqlite3.connect(f"file:{store}?mode=ro", uri=True)) as database,
        ):
            return database.execute("SELECT total(length(numbers)) / 8 FROM batches").fetchone()[0]
        return 0

    @contextlib.contextmanager
    def running():
        before = stored()
        arguments = spec, "--data", data, "--output", output, "--keep", "id"
        with Training(*arguments, command="run") as job:
            wait_until(lambda: stored() > before or job.process.poll() is not None)
            yield job

    with running() as job:
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.process.wait(PATIENCE) == 130 and "run the same command" in job.log
    with running() as job:
        psutil.Process(job.process.pid).rlimit(psutil.RLIMIT_FSIZE, (store.stat().st_size,) * 2)
        assert job.process.wait(PATIENCE) == 1 and "free some space" in job.log
    with running() as job:
        job.process.kill()
    assert not output.exists()
    with running() as job:
        job.workers()[0].kill()
        summary = job.summary()
    assert summary["rows"] == ROWS and 0 < summary["resumed_from"] < ROWS
    assert "rows/s" in job.log and "left" in job.log and "stage 0 (m" in job.log
    found = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(each["id"], each["m.loud"]) for each in found] == [
        (f"{row:05}", "WORD " * (row % 7) + "END") for row in range(ROWS)
    ]
