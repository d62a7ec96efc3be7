import httpx
import pytest

import hetero
from hetero.split.results import kept_results
from tests.split.models import ZOO_MAP, zoo


@pytest.fixture(scope="package")
def split_zoo(ray_cluster):
    model = hetero.distribute(zoo(), ZOO_MAP, fallback="cpu")
    yield model
    model.close()


@pytest.fixture
def plain():
    return zoo()


@pytest.fixture(params=["sent", "kept"])
def results(request, monkeypatch):
    """The tests' tensors are so small that they would all come back at once."""
    if request.param == "kept":
        monkeypatch.setattr(kept_results, "SMALL_BYTES", 0)


@pytest.fixture
def split(split_zoo, plain, results):
    """One split model for all tests, put back to the state of `plain` for each."""
    state = {name: each for name, each in plain.state_dict().items() if "grows" not in name}
    split_zoo.load_state_dict(state, strict=False)
    split_zoo.zero_grad()
    return split_zoo.train().requires_grad_()


@pytest.fixture(scope="session")
def pretrained():
    """Loads from the Hugging Face hub, or skips the test where that cannot be reached."""

    def load(kind, name, **options):
        try:
            return kind.from_pretrained(name, **options)
        except (OSError, httpx.HTTPError) as error:
            pytest.skip(f"{name} cannot be fetched from the Hugging Face hub: {error}")

    return load
