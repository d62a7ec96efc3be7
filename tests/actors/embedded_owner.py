"""A user's program on the embedded Ray. It prints one line of JSON, and nothing else."""

import json
import os
import signal
import sys
import time

import psutil
import ray  # noqa: F401  (before hetero, so that Ray has read its variables already)

import hetero
from hetero.actors.cluster import connect
from hetero.actors.embedded import embedded_ray

SPEC = {
    "name": "chatty",
    "inputs": {"x": {"dtype": "float32"}},
    "modules": [{"name": "y", "type": "tests.actors.layers:Chatty"}],
}


def family():
    return psutil.Process().children(recursive=True)


def start_twice():
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    with connect():
        signal.raise_signal(signal.SIGTERM)
        assert signals == [signal.SIGTERM]
    with hetero.Pipeline(SPEC, retry=True) as pipeline:
        os.kill(pipeline.workers()[0]["pid"], signal.SIGKILL)
        answer = pipeline(x=[1.0])["y"].tolist()
        time.sleep(1)  # Ray collects a worker's output now and then
        sockets = psutil.net_connections("tcp")
        hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        processes = [process.pid for process in family()]
    print(json.dumps({"answer": answer, "hosts": sorted(hosts), "processes": processes}))


def wait_to_be_killed():
    with hetero.Pipeline(SPEC):
        print(json.dumps([process.pid for process in family()]), flush=True)
        signal.pause()


def close_after_rays_death():
    with hetero.Pipeline(SPEC):
        for process in psutil.Process().children():
            if process.name() in ("gcs_server", "raylet"):
                process.kill()
    print("closed")


def share_one_gpu():
    spec = SPEC | {"fallback": "cpu", "workers": {"cuda": {"replicas": 6}}}
    spec["modules"] = [{"name": "y", "type": "ReLU", "device": "cuda"}]
    with embedded_ray(num_gpus=1), hetero.Pipeline(spec) as pipeline:
        print(sum(bundle.gpus > 0 for bundle in pipeline.plan.bundles), len(pipeline.workers()))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
