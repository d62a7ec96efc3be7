import os

import psutil
import pytest
import ray
from ray._private.state import actors

import hetero
from tests.api.support import one_module
from tests.server import wait_until


@pytest.mark.slow
def test_a_killed_actors_pipeline_frees_its_reservation_and_leaves_no_actor(ray_cluster):
    spec = one_module("ReLU")

    @ray.remote(num_cpus=0)
    class Owner:
        def open(self):
            self.pipeline = hetero.Pipeline(spec)
            return os.getpid()

    def in_use():
        groups = ray.util.placement_group_table().items()
        reserved = {id for id, group in groups if group["state"] != "REMOVED"}
        return reserved, {id for id, actor in actors().items() if actor["State"] != "DEAD"}

    before, owner = in_use(), Owner.remote()
    pid = ray.get(owner.open.remote())
    assert len(in_use()[0] - before[0]) == 1
    psutil.Process(pid).kill()
    wait_until(lambda: all(map(set.issubset, in_use(), before)), 60)
