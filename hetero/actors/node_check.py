"""Asks other nodes whether they can run workers, before an actor dies there of an import."""

import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hetero import __version__
from hetero.errors import ClusterError
from hetero.scheduler.plan import Node

INSPECTION_TASK = "hetero-node-check"

_ANSWER_SECONDS = 600.0  # a job's runtime environment may have to be installed first


def check_nodes(nodes: Iterable[Node], check_open: Callable[[], None]) -> None:
    """Raise `ClusterError` for a node without this release. `check_open` may end the wait."""
    asked = {
        _inspection()
        .options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False))
        .remote(__version__): node
        for node in nodes
    }
    give_up = time.monotonic() + _ANSWER_SECONDS
    try:
        while asked:
            done, pending = ray.wait(list(asked), timeout=0.25)
            check_open()
            for answer in done:
                _check_answer(asked.pop(answer), answer)
            if pending and time.monotonic() > give_up:
                raise ClusterError(
                    f"{_name(asked[pending[0]])} started no process in {_ANSWER_SECONDS:g} s; "
                    "see Ray's logs there, or take it out of the cluster"
                )
    finally:
        for answer in asked if ray.is_initialized() else ():
            ray.cancel(answer)


def _check_answer(node: Node, answer: Any) -> None:
    try:
        fault = ray.get(answer)
    except RuntimeEnvSetupError as error:
        fault = f"cannot set up the job's environment ({str(error).strip().splitlines()[-1]})"
    except RayError:
        return  # The node is going away. Starting an actor there reports that as a lost node.
    if fault is not None:
        raise ClusterError(
            f"{_name(node)} {fault}; install hetero {__version__} in the Python that runs Ray "
            "on every node"
        )


def _name(node: Node) -> str:
    return f"node {node.id[:12]} ({node.host})"


@cache
def _inspection() -> Any:
    # Nested, so that it is sent as code rather than as the name of something in hetero.
    def inspect_node(wanted: str) -> str | None:
        from importlib.util import find_spec

        try:
            from hetero import __version__ as found
        except ImportError:
            return "lacks hetero"
        if found != wanted:
            return f"has hetero {found}, but the caller has {wanted}"
        return None if find_spec("torch") else "lacks torch"

    return ray.remote(name=INSPECTION_TASK, num_cpus=0, max_retries=0)(inspect_node)
