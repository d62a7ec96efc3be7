"""Start a small Ray cluster on this machine, and keep it until Ctrl-C.

It listens on loopback only, contacts no other host, and leaves nothing behind. Once it is up, it
prints the shell commands that point `hetero` and `ray job submit` at it.
"""

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

from hetero.actors.compat import staying_on_loopback
from hetero.actors.embedded import quiet_environment, session_folder

OBJECT_STORE_BYTES = 1 << 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="nodes besides the head")
    parser.add_argument("--cpus", type=int, default=1, help="of each worker node")
    parser.add_argument("--gpus", type=int, default=0, help="of the first worker node")
    parser.add_argument("--dashboard-port", type=int, default=8265, help="it takes the jobs")
    arguments = parser.parse_args()
    with session_folder() as folder, staying_on_loopback(), contextlib.ExitStack() as stack:
        token_file = prepare_environment(folder)
        # Each node unpacks a job's files in its folder, and first deletes whatever lies there.
        node_folders = [stack.enter_context(session_folder()) for _ in range(arguments.workers)]
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        add_nodes(cluster, folder, node_folders, arguments)
        # Without this note in its node's folder, a job joins any Ray that runs on this machine.
        for node_folder in (folder, *node_folders):
            (node_folder / "ray_current_cluster").write_text(cluster.address)
        # Only now, as each node sets a handler of its own that would end that node alone.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: sys.exit(0))
        print(f"export RAY_ADDRESS={cluster.address}")
        print(f"export RAY_API_SERVER_ADDRESS=http://{cluster.webui_url}")
        print(f"export RAY_AUTH_TOKEN=$(cat {token_file})", flush=True)
        print("The cluster is up. Run those lines in another shell.", file=sys.stderr)
        signal.pause()


def prepare_environment(folder: Path) -> Path:
    """Returns the file that holds the token."""
    os.environ.pop("RAY_ADDRESS", None)
    # Ray gets a private home, but models that were downloaded before are to be found.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.update(quiet_environment(folder), RAY_TMPDIR=str(folder))
    (folder / "ray").mkdir()  # where Ray notes the address, rather than over another cluster's
    # A job's command, such as `hetero`, comes from the environment of this Python.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    token_file = folder / "token"
    token_file.write_text(os.environ["RAY_AUTH_TOKEN"])
    return token_file


def add_nodes(
    cluster: Cluster, head_folder: Path, node_folders: list[Path], arguments: argparse.Namespace
) -> None:
    """As on a real cluster, the head takes no worker. Node N has the label `node: worker-N`."""
    cluster.add_node(
        num_cpus=0,
        object_store_memory=OBJECT_STORE_BYTES,
        temp_dir=str(head_folder),
        include_dashboard=True,
        dashboard_port=arguments.dashboard_port,
    )
    for index, folder in enumerate(node_folders):
        cluster.add_node(
            num_cpus=arguments.cpus,
            num_gpus=arguments.gpus if index == 0 else 0,
            object_store_memory=OBJECT_STORE_BYTES,
            temp_dir=str(folder),
            include_log_monitor=True,  # or what its workers print would reach no log
            labels={"node": f"worker-{index + 1}"},
        )


if __name__ == "__main__":
    main()
