"""Two Ray nodes with a real link between them: results, speed, and a cut. Needs root and iproute2.

    python benchmarks/two_nodes.py [--only results speed cut] [--mebibytes 64] [--calls 15]

Method. The script moves into network and process namespaces of its own, so nothing can leave the
machine and nothing outlives it. The head and the caller are on the near node. The far node has a
second network namespace, joined to the first by a veth pair. Ray has its default health checks.

Results: the digits example runs once with both workers near, and once with one far. Outputs,
gradients and the weights after five steps must have the same bits.

Speed: workers compute x + 1 on float32, under hetero and as plain Ray actors that pass torch
tensors by reference. Every process has one compute thread and hetero's allocator settings. The
figure is the median round trip after three calls to warm up, with every result checked.

Cut: the far end of the link goes down under a trained pipeline. A request must be answered, or
fail with a typed error, by its deadline. Then the worker must come back near, with its weights.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
from peers.chains import Adder
from peers.process import COMMON_SETTINGS, WORKER_CPUS
from report import hardware, print_table, verdict

import hetero
from hetero.actors.cluster import connect
from hetero.actors.embedded import quiet_environment, session_folder
from hetero.spec import load_spec

NEAR, FAR = "192.0.2.1", "192.0.2.2"  # reserved for documentation, and routed nowhere
DIGITS = Path(__file__).resolve().parents[1] / "examples/digits.yaml"
ROUTES = {"caller → far → caller": ["far"], "caller → near → far → caller": ["near", "far"]}
PARTS = ("results", "speed", "cut")  # in this order, since the link is never mended
SPEED_TARGET = 2
DEADLINE_SECONDS = 10
RECOVERY_SECONDS = 180

Row = tuple[str, str, bool]


def rerun_in_namespaces() -> int:
    with session_folder() as folder:
        environment = os.environ | COMMON_SETTINGS | quiet_environment(folder)
        environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_ADDRESS": f"{NEAR}:6379"}
        unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        return subprocess.call([*unshare, sys.executable, *sys.argv, "--inside"], env=environment)


def ip(commands: str, prefix: tuple[str, ...] = ()) -> None:
    subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)


def start_nodes() -> Callable[[], None]:
    """Returns the function that cuts the link."""
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
    )
    assert holder.stdout is not None
    holder.stdout.readline()
    far_side = ("nsenter", f"--target={holder.pid}", "--net")
    ip(f"link add near type veth peer name far netns {holder.pid}")
    for side, address, prefix, role in [
        ("near", NEAR, (), ["--head", "--include-dashboard=false"]),
        ("far", FAR, far_side, [f"--address={NEAR}:6379"]),
    ]:
        ip(f"link set lo up\naddress add {address}/24 dev {side}\nlink set {side} up", prefix)
        command = [*prefix, sys.executable, "-m", "ray.scripts.scripts", "start", *role]
        command += [f"--node-ip-address={address}", f"--labels=side={side}", "--num-cpus=1"]
        command += [f"--temp-dir={Path.home() / side}", f"--object-store-memory={2 << 30}"]
        started = subprocess.run(command, capture_output=True, text=True)
        if started.returncode:
            sys.exit(started.stdout + started.stderr)
    return partial(ip, "link set far down", far_side)


def digits(**workers: dict[str, Any]) -> dict[str, Any]:
    return load_spec(DIGITS).model_dump(mode="json") | {"workers": workers}


def on(side: str) -> dict[str, Any]:
    return {"labels": {"side": side}}


def pixels() -> torch.Tensor:
    return 16 * torch.rand(2000, 64, generator=torch.Generator().manual_seed(0))


def digits_results(side: str) -> list[torch.Tensor]:
    with hetero.Pipeline(digits(cpu=on("near"), cuda=on(side))) as pipeline:
        x = pixels().requires_grad_()
        outputs = pipeline(pixels=x)
        sum(outputs.values()).backward()
        results = [*outputs.values(), x.grad, *pipeline.gradients().values()]
        pipeline.zero_grad()
        for _ in range(5):
            pipeline.train_step({"pixels": pixels()}, micro_batches=3)
        return [*results, *pipeline.state_dict().values()]


def compare_results() -> Iterator[Row]:
    pairs = list(zip(digits_results("near"), digits_results("far"), strict=True))
    equal = sum(torch.equal(*pair) for pair in pairs)
    yield "Tensors with one node's bits", f"{equal} of {len(pairs)}", equal == len(pairs)


@contextlib.contextmanager
def hetero_route(sides: list[str]) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    spec = {
        "name": "route",
        "inputs": {"x": {"dtype": "float32"}},
        "modules": [
            {"name": side, "type": "peers.chains:AddOne", "worker": side, "device": "cpu"}
            for side in sides
        ],
        "workers": {side: on(side) | {"cpus": WORKER_CPUS} for side in sides},
    }
    with hetero.Pipeline(spec) as pipeline, torch.no_grad():
        yield lambda x: pipeline(x=x)[sides[-1]]


@contextlib.contextmanager
def plain_route(sides: list[str]) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    def call(value: Any) -> torch.Tensor:
        for actor in actors:
            value = actor.add_one.remote(value)
        return ray.get(value)

    actors = [
        ray.remote(num_cpus=WORKER_CPUS, label_selector={"side": side})(Adder).remote()
        for side in sides
    ]
    yield call
    for actor in actors:
        ray.kill(actor)


def median_seconds(route: Any, sides: list[str], mebibytes: int, calls: int) -> float:
    x = torch.randn(mebibytes << 18)
    durations = []
    with route(sides) as call:
        for _ in range(3 + calls):
            x = expected = x.neg()  # a new value each time, so that a stale buffer would show
            for _ in sides:
                expected = expected + 1
            began = time.perf_counter()
            result = call(x)
            durations.append(time.perf_counter() - began)
            assert torch.equal(result, expected), "a wrong answer"
    return statistics.median(durations[3:])


def compare_speed(mebibytes: int, calls: int) -> Iterator[Row]:
    for title, sides in ROUTES.items():
        ours = median_seconds(hetero_route, sides, mebibytes, calls)
        theirs = median_seconds(plain_route, sides, mebibytes, calls)
        yield (
            f"{mebibytes} MiB, {title}: {SPEED_TARGET}× plain Ray actors",
            f"{ours * 1000:.0f} ms against {theirs * 1000:.0f} ms, {theirs / ours:.2f}×",
            theirs / ours >= SPEED_TARGET,
        )


def survive(cut: Callable[[], None]) -> Iterator[Row]:
    # The near node is full at the start, so that the workers go far but are free to come back.
    filler = ray.util.placement_group([{"CPU": 1}], bundle_label_selector=[{"side": "near"}])
    ray.get(filler.ready())
    while ray.available_resources().get("CPU") != 1:
        time.sleep(0.1)
    batch = {"pixels": pixels()}
    with hetero.Pipeline(digits(), timeout=DEADLINE_SECONDS) as pipeline:
        ray.util.remove_placement_group(filler)
        far_nodes = {worker["node"] for worker in pipeline.workers()}
        assert ray.get_runtime_context().get_node_id() not in far_nodes
        pipeline.train_step(batch)
        before = pipeline.submit(batch).result()
        cut()
        began = time.monotonic()
        error = pipeline.submit(batch).exception()
        seconds = time.monotonic() - began
        yield (
            f"Cut link: an answer or a typed error by the deadline of {DEADLINE_SECONDS} s",
            f"{type(error).__name__ if error else 'an answer'} after {seconds:.1f} s",
            isinstance(error, hetero.HeteroError | None) and seconds < DEADLINE_SECONDS + 1,
        )
        after = pipeline.submit(batch, timeout=RECOVERY_SECONDS).result()
        yield (
            "Cut link: the same answers from the other node",
            f"after {time.monotonic() - began:.0f} s",
            all(torch.equal(before[name], after[name]) for name in before),
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--mebibytes", type=int, default=64)
    parser.add_argument("--calls", type=int, default=15)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        return rerun_in_namespaces()
    if os.getpid() != 1:
        sys.exit("--inside is for the script itself, once it is in its namespaces")
    cut = start_nodes()
    parts = (compare_results(), compare_speed(arguments.mebibytes, arguments.calls), survive(cut))
    rows = []
    with connect():
        for name, part in zip(PARTS, parts, strict=True):
            for row in part if name in arguments.only else ():
                print(f"{row[0]}: {row[1]}", file=sys.stderr)
                rows.append(row)
    print(hardware("torch", "ray"))
    print_table(["Target", "Measured", ""], ([*row, verdict(met)] for *row, met in rows))
    return 0 if all(met for *_, met in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
