"""A worker node on loopback, which `ray start --address` refuses to be: ADDRESS FOLDER."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    address, folder = sys.argv[1:]
    Node(RayParams(gcs_address=address, temp_dir=folder, num_cpus=1, object_store_memory=1 << 28))
    print("up", flush=True)
    signal.pause()
