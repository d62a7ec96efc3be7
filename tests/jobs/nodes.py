"""What test_parallel.py runs, as the first process of network and process namespaces of its own."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.jobs.gated import ROWS, assert_whole, calls, prepare
from tests.replicas.nodes import Node, start_head
from tests.server import wait_until


def hetero(*arguments, prefix=()):
    command = [*prefix, sys.executable, "-m", "hetero", "run", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def assert_refused(process, cause):
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 2 and cause in stderr, stderr


def main():
    assert os.getpid() == 1
    start_head()
    nodes = [Node(number) for number in range(2, 5)]
    folder = Path.home()
    flags = prepare(folder, workers={"cpu": {"cpus": 1}})
    output = ["--output", f"{folder}/out/"]
    assert_refused(hetero(*flags, *output, "--parallel", "4"), "room for only 3")

    # The command alone has a disk of its own at this path.
    (private := folder / "private").mkdir()
    mount = f'mount -t tmpfs none {shlex.quote(str(private))} && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    hidden = hetero(*flags, "--output", f"{private}/out/", "--parallel", "1", prefix=prefix)
    assert_refused(hidden, f"cannot see {private}/out")
    assert not (folder / "calls").exists()

    (folder / "gate").write_text("100")
    job = hetero(*flags, *output, "--parallel", "3")
    wait_until(lambda: len(list(folder.glob("held-*"))) == 3 or job.poll())
    assert job.poll() is None, job.communicate()
    assert len({call.network for call in calls(folder)}) == 3
    nodes[0].cut()  # it still has the disk, and finishes its share there
    nodes[1].kill()
    (folder / "gate").unlink()
    stdout, stderr = job.communicate(timeout=150)
    assert job.returncode == 0 and stderr.count("was lost") >= 2, stderr
    assert json.loads(stdout) == {"rows": ROWS, "skipped": 0, "resumed_from": 0}
    assert_whole(folder / "out")


if __name__ == "__main__":
    main()
