import contextlib
import gc
import os
import sys
from pathlib import Path

import pytest

from tests import forking

# Each of these folders has one server or model for all the files in and below it. The first that
# matches counts.
SHARING_A_FIXTURE = ("api/v2", "api/monitoring", "api", "split")
# The longest go first, so that short ones fill both processes to the end.
LONGEST = (
    "api",
    "split",
    "actors",
    "jobs",
    "examples",
    "faults",
    "docs",
    "service",
    "pipeline",
    "kernels",
    "api/v2",
    "api/monitoring",
)


def has_gpu():
    import torch  # not before pytest_configure has set its variable

    return torch.cuda.is_available()


def pytest_configure(config):
    # An idle OpenMP thread would spin for milliseconds, on a core that another process needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # xdist's processes inherit the server. With a GPU, every process starts as a user's does.
    if sys.platform != "linux" or forking.FOLDER in os.environ or has_gpu():
        return
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(forking.serving())


def folder_of(item):
    path = item.path.relative_to(Path(__file__).parent)
    return next(filter(path.is_relative_to, SHARING_A_FIXTURE), path.parent.as_posix())


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    order = {folder: place for place, folder in enumerate(LONGEST)}
    items.sort(key=lambda item: order.get(folder_of(item), len(order)))
    for item in items:
        folder = folder_of(item)
        group = folder if folder in SHARING_A_FIXTURE else f"{folder}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group.replace("/", ".")))
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports make millions of lasting objects, which each collection would walk
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def ray_cluster():
    """One quiet embedded Ray for the whole session, which pipelines in this process join."""
    from hetero.actors.cluster import connect

    with connect() as connection:
        yield connection
