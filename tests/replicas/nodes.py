"""What test_nodes.py runs, as the first process of network and process namespaces of its own."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

import hetero
from hetero.errors import ClusterError
from tests.replicas.support import (
    assert_identical,
    assert_same_bits,
    batch,
    before_next_sum,
    host_of,
    listening,
    motley_spec,
)

NETWORK = "192.0.2"  # reserved for documentation, and routed nowhere
HEAD = f"{NETWORK}.1"
GROUP = ["cpu", "cpu#1"]
QUICK_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 3000,
    "health_check_failure_threshold": 4,
}


def ip(commands, prefix=()):
    subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)


def start_ray(address, prefix, *options):
    command = [*prefix, sys.executable, "-m", "ray.scripts.scripts", "start", *options]
    command += [f"--node-ip-address={address}", f"--object-store-memory={1 << 27}"]
    subprocess.run([*command, f"--temp-dir={Path.home() / address[-1]}"], check=True)


class Node:
    def __init__(self, number):
        self.address, self._port = f"{NETWORK}.{number}", f"port{number}"
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        holder.stdout.readline()
        self._namespace = os.readlink(f"/proc/{holder.pid}/ns/net")
        inside = ("nsenter", f"--target={holder.pid}", "--net")
        self.ip = partial(ip, prefix=inside)
        ip(f"link add {self._port} type veth peer name own netns {holder.pid}")
        ip(f"link set {self._port} master switch up")
        self.ip(f"link set lo up\naddress add {self.address}/24 dev own\nlink set own up")
        start_ray(self.address, inside, f"--address={HEAD}:6379", "--num-cpus=1")

    def cut(self):
        ip(f"link set {self._port} nomaster")  # packets vanish, and neither side is told

    def kill(self):
        for process in psutil.process_iter():
            try:
                if os.readlink(f"/proc/{process.pid}/ns/net") == self._namespace:
                    process.kill()
            except (OSError, psutil.NoSuchProcess):
                continue


def start_head():
    ip(f"link set lo up\nlink add switch type bridge\naddress add {HEAD}/24 dev switch")
    ip("link set switch address 02:00:00:00:00:01 up")
    config = f"--system-config={json.dumps(QUICK_CHECKS)}"
    start_ray(HEAD, (), "--head", "--include-dashboard=false", "--num-cpus=0", config)


def main():
    assert os.getpid() == 1
    start_head()
    nodes = {node.address: node for node in map(Node, range(2, 6))}
    with hetero.Pipeline(motley_spec(2, cpus=1), timeout=10) as pipeline:
        train_through_faults(pipeline, nodes)


def train_through_faults(pipeline, nodes):
    driver, folder = pipeline.driver, Path.home() / "checkpoint"

    def step(seed):
        began = time.monotonic()
        result = pipeline.train_step(batch(seed), 4, timeout=120)
        print(f"step {seed} took {time.monotonic() - began:.1f} s", flush=True)
        return result

    def places():
        return [nodes[host] for host in driver.call_each(GROUP, host_of)]

    pipeline.save_checkpoint(folder)
    before = driver.call_each(GROUP, listening)
    expected = [step(seed) for seed in range(8)], pipeline.state_dict()
    first, second = places()
    assert first is not second
    for node, old, now in zip(places(), before, driver.call_each(GROUP, listening), strict=True):
        assert [host for host, _ in now - old] == [node.address]
    pipeline.load_checkpoint(folder)
    results = [step(0), step(1)]

    # The caller reaches both replicas, but they lose each other.
    weights = pipeline.state_dict()
    first.ip(f"route add blackhole {second.address}")
    with pytest.raises(ClusterError, match="replicas of worker 'cpu' cannot reach each other"):
        step(2)
    assert_same_bits(pipeline.state_dict(), weights)
    first.ip(f"route delete blackhole {second.address}")
    results += [step(2), step(3)]
    assert pipeline.statistics().restarts == 0

    before_next_sum(pipeline, second.cut)
    results += [step(4), step(5)]
    assert second not in places()

    lost = places()[0]
    before_next_sum(pipeline, lost.kill)
    results += [step(6), step(7)]
    assert lost not in places()

    assert_same_bits((results, pipeline.state_dict()), expected)
    assert_identical(pipeline)


if __name__ == "__main__":
    main()
