"""How many cores this process may really use, whatever Ray was told."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class ThreadPlan:
    """What the plan says of one actor's threads."""

    threads: int
    neighbours: int  # the pipeline's actors on its node, itself included
    is_declared: bool  # by the worker's `cpus`
    node_cpus: int = 1
    hands_over: bool = False  # it is or calls a part of a model, and so computes in short spells

    def fixed(self, cores: int) -> int:
        """The plan counts the CPUs that Ray was told of, and there may be fewer."""
        return max(1, min(self.threads, cores if self.is_declared else cores // self.neighbours))

    def among(self, cores: int, at_once: int) -> int:
        """While only so many of the neighbours compute."""
        return max(self.fixed(cores), min(cores, self.node_cpus) // at_once)


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def count_cores(own_groups: Path = _OWN_GROUPS, groups: Path = _GROUPS) -> int:
    """By affinity, and by the tightest CPU quota of its cgroup and those above it."""
    return max(1, math.floor(min([len(allowed_cores()), *_quotas(own_groups, groups)])))


def _quotas(own_groups: Path, groups: Path) -> Iterator[float]:
    for line in own_groups.read_text().splitlines() if own_groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):  # a container sees only the last of these
            folder = groups / controllers / group
            if (folder / files[0]).exists():
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
