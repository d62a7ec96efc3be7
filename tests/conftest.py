import pytest
import torch

# Each of these folders has one server or model for all its files.
SHARING_A_FIXTURE = ("api", "inference", "observe", "split")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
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
