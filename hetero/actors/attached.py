"""Joining a running cluster. Ray retries most faults for minutes, so they are looked for first."""

import contextlib
import logging
from collections.abc import Iterator

import grpc
import ray

from hetero.actors import compat
from hetero.errors import ClusterError, SpecError, UnauthorizedError

_ANSWER_SECONDS = 10.0
_FIND_NODE_SECONDS = 3

_HOW_TO_GIVE_A_TOKEN = (
    "put the one that `ray get-auth-token` prints on the head into RAY_AUTH_TOKEN, or into a file "
    "named by RAY_AUTH_TOKEN_PATH (if the cluster has none, set RAY_AUTH_MODE=disabled)"
)
RUN_ON_A_NODE = (
    "run hetero on a node of the cluster, send it there with `ray job submit`, or make this "
    "machine a node with `ray start --address=HEAD:6379 --num-cpus=0 --num-gpus=0`"
)


@contextlib.contextmanager
def attached_ray(address: str) -> Iterator[None]:
    """`address` is the head's host and port, or "auto" for the cluster of this machine."""
    address = _latest_local_cluster() if address == "auto" else address
    with contextlib.ExitStack() as stack:
        if compat.is_localhost(_host_of(address)):
            stack.enter_context(compat.staying_on_loopback())
        _check_token(address)
        _check_head(address)
        _check_own_node(address)
        stack.callback(ray.shutdown)
        ray.init(address, logging_level=logging.ERROR)
        yield


def _latest_local_cluster() -> str:
    address = compat.find_local_cluster()
    if address is None:
        raise ClusterError(
            "the address is 'auto', but no Ray cluster runs on this machine; start one, or leave "
            "the address out for an embedded Ray"
        )
    return address


def _host_of(address: str) -> str:
    if "://" in address:
        kind = "Ray Client" if address.startswith("ray://") else "a URL, such as the dashboard's"
        raise SpecError(
            f"the address {address} is for {kind}, which cannot carry a pipeline; give the "
            f"head's host:port (usually port 6379), and {RUN_ON_A_NODE}",
            "address",
        )
    host, port = compat.split_address(address)
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise SpecError(
            f"the address {address!r} is not host:port; give the head's, such as head:6379",
            "address",
        )
    return host


def _check_token(address: str) -> None:
    """Without a token, Ray's own client would abort the process."""
    compat.forget_cached_token()  # the user may have just corrected it
    if compat.is_token_missing():
        raise UnauthorizedError(
            f"no token was found for the Ray cluster at {address}; {_HOW_TO_GIVE_A_TOKEN}"
        )


def _check_head(address: str) -> None:
    try:
        compat.ping_head(address, _ANSWER_SECONDS)
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            raise UnauthorizedError(
                f"the Ray cluster at {address} refused the token; {_HOW_TO_GIVE_A_TOKEN}"
            ) from None
        raise ClusterError(
            f"cannot reach a Ray cluster at {address}; check that its head is running, and that "
            "this is the port given to `ray start --head` (usually 6379), not the dashboard's"
        ) from error


def _check_own_node(address: str) -> None:
    """A caller sends and receives through the Ray node of its own machine."""
    if not compat.has_node_on_this_machine(address, _FIND_NODE_SECONDS):
        raise ClusterError(
            f"this machine is not a node of the Ray cluster at {address}; {RUN_ON_A_NODE}"
        )
