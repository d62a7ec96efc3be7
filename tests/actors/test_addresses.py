"""Addresses that lead to no cluster. Each is refused before Ray is started."""

import socket

import pytest

from hetero.actors import attached
from hetero.actors.cluster import connect
from hetero.errors import ClusterError, SpecError
from tests.actors.support import DIGITS, DIGITS_DATA, own_environment, run


@pytest.fixture
def own_socket():
    """Bound, so that its port is no one else's."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def address_of(bound):
    return f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("ray://{}", "Ray Client.*ray job submit"),
        ("http://{}", "dashboard.*host:port"),
        ("127.0.0.1", "is not host:port"),
        ("127.0.0.1:port", "is not host:port"),
        ("127.0.0.1:70000", "is not host:port"),
    ],
)
def test_an_address_of_the_wrong_form_says_what_to_give(own_socket, pattern, words):
    address = pattern.format(address_of(own_socket))
    with pytest.raises(SpecError, match=words), attached.attached_ray(address):
        pass


def test_a_port_that_never_answers_is_given_up(own_socket, ray_cluster, monkeypatch):
    monkeypatch.setattr(attached, "_ANSWER_SECONDS", 0.5)
    own_socket.listen()
    address = address_of(own_socket)
    with pytest.raises(ClusterError, match="cannot reach"), attached.attached_ray(address):
        pass


def test_a_cluster_that_is_down_is_one_sentence(own_socket):
    address = address_of(own_socket)
    environment = own_environment(RAY_AUTH_TOKEN="any", RAY_ADDRESS=address)
    result = run("hetero", "run", DIGITS, "--data", DIGITS_DATA, env=environment)
    (sentence,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot reach a Ray cluster at {address}" in sentence


def test_a_second_cluster_is_refused_rather_than_ignored(own_socket, ray_cluster):
    with pytest.raises(SpecError, match="only one cluster"):
        connect(address_of(own_socket))
