"""Three worker processes in a chain, each computing x + 1, built in several ways."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import rpc

import hetero
from hetero.actors.cluster import connect
from peers.process import WORKER_CPUS

WORKERS = ("first", "second", "third")
Chain = Callable[[Tensor], Tensor]


class AddOne(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + 1


def chain_spec(last_type: str = "peers.chains:AddOne") -> dict[str, Any]:
    types = ["peers.chains:AddOne", "peers.chains:AddOne", last_type]
    return {
        "name": "chain",
        "inputs": {"x": {"dtype": "float32"}},
        "modules": [
            {"name": name, "type": module_type, "device": "cpu", "worker": name}
            for name, module_type in zip(WORKERS, types, strict=True)
        ],
        "workers": {name: {"cpus": WORKER_CPUS} for name in WORKERS},
    }


@contextmanager
def hetero_chain(link: str) -> Iterator[Chain]:
    with hetero.Pipeline(chain_spec(), link=link) as pipeline:
        yield lambda x: pipeline(x=x)["third"]


@contextmanager
def misinformed_chain() -> Iterator[Chain]:
    """Ray is told of four times the cores that there are, and the workers choose their threads."""
    cpus = 4 * len(os.sched_getaffinity(0))
    os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": cpus})
    with hetero.Pipeline(chain_spec() | {"workers": {}}) as pipeline:
        assert pipeline.plan.workers[0].replicas[0].threads == cpus // len(WORKERS)
        yield lambda x: pipeline(x=x)["third"]


class Adder:
    def add_one(self, x: Tensor) -> Tensor:
        return x + 1


def _ray_actors() -> list[Any]:
    import ray

    return [ray.remote(num_cpus=WORKER_CPUS)(Adder).remote() for _ in WORKERS]


@contextmanager
def ray_actor_chain() -> Iterator[Chain]:
    """Each result goes to the next actor by reference, never through the caller."""
    import ray

    def call(value: Any) -> Tensor:
        for actor in actors:
            value = actor.add_one.remote(value)
        return ray.get(value)

    with connect():
        actors = _ray_actors()
        yield call


@contextmanager
def compiled_graph_chain() -> Iterator[Chain]:
    import ray
    from ray.dag import InputNode

    with connect():
        actors = _ray_actors()
        with InputNode() as node:
            for actor in actors:
                node = actor.add_one.bind(node)
        graph = node.experimental_compile()
        yield lambda x: ray.get(graph.execute(x), timeout=60)


def _add_one_over_rpc(x: Any) -> Tensor:
    return (x if isinstance(x, Tensor) else x.to_here()) + 1


def _join_rpc(rank: int, rendezvous: str) -> None:
    names = (*WORKERS, "caller")
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{rendezvous}")
    rpc.init_rpc(names[rank], rank=rank, world_size=len(names), rpc_backend_options=options)


def _serve_rpc(rank: int, rendezvous: str) -> None:
    _join_rpc(rank, rendezvous)
    rpc.shutdown(timeout=0)


@contextmanager
def torch_rpc_chain() -> Iterator[Chain]:
    """Each worker fetches the result before it by remote reference."""

    def call(value: Any) -> Tensor:
        for worker in WORKERS[:-1]:
            value = rpc.remote(worker, _add_one_over_rpc, (value,))
        return rpc.rpc_sync(WORKERS[-1], _add_one_over_rpc, (value,))

    with tempfile.TemporaryDirectory() as folder:
        rendezvous = f"{folder}/rendezvous"
        torch.multiprocessing.spawn(_serve_rpc, (rendezvous,), len(WORKERS), join=False)
        _join_rpc(len(WORKERS), rendezvous)
        yield call
        rpc.shutdown()


CHAINS: dict[str, Callable[[], AbstractContextManager[Chain]]] = {
    "hetero": partial(hetero_chain, "auto"),
    "hetero-misinformed": misinformed_chain,
    "hetero-ray-link": partial(hetero_chain, "ray"),
    "ray-actors": ray_actor_chain,
    "compiled-graph": compiled_graph_chain,
    "torch-rpc": torch_rpc_chain,
}
