import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def ray_cluster():
    """One quiet embedded Ray for the whole session, which pipelines in this process join."""
    from hetero.actors.cluster import connect

    with connect() as connection:
        yield connection
