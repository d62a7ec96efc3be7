import pytest
import torch

# Each of these folders has one server or model for all its files.
SHARING_A_FIXTURE = ("api", "inference", "observe", "split")
# The longest go first, so that short ones fill both processes to the end.
LONGEST = (
    "api",
    "split",
    "faults",
    "pipeline",
    "actors",
    "docs",
    "service",
    "inference",
    "observe",
)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    order = {folder: place for place, folder in enumerate(LONGEST)}
    items.sort(key=lambda item: order.get(item.path.parent.name, len(order)))
    has_gpu = torch.cuda.is_available()
    for item in items:
        folder = item.path.parent.name
        group = folder if folder in SHARING_A_FIXTURE else f"{folder}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def ray_cluster():
    """One quiet embedded Ray for the whole session, which pipelines in this process join."""
    from hetero.actors.cluster import connect

    with connect() as connection:
        yield connection
