"""Replicas on Ray nodes that each have a network namespace, joined by a bridge."""

import shutil
import sys

import pytest

from hetero.actors.embedded import quiet_environment, session_folder
from tests import forking
from tests.actors.support import own_environment, run, unsharing
from tests.replicas.nodes import HEAD


@pytest.mark.slow
@pytest.mark.long
def test_training_keeps_its_bits_through_a_partition_a_cut_link_and_a_lost_node():
    if shutil.which("ip") is None:
        pytest.skip("needs iproute2")
    unshare = unsharing("--net", "--pid", "--mount-proc", "--kill-child")
    with session_folder() as folder:
        cluster = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_ADDRESS": f"{HEAD}:6379"}
        environment = own_environment(**quiet_environment(folder) | forking.FRESH | cluster)
        result = run(*unshare, sys.executable, "-m", "tests.replicas.nodes", env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
