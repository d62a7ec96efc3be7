"""The global random generators of Python and NumPy, from which a user's module may draw."""

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np


def seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextlib.contextmanager
def fork_python() -> Iterator[None]:
    """As `torch.random.fork_rng`: what is drawn or seeded within leaves no trace."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def seeding_python(seed: int) -> Iterator[None]:
    """Around a constructor. A generator that it uses or seeds stays as it leaves it."""
    python, numpy = random.getstate(), np.random.get_state()
    seed_python(seed)
    seeded = random.getstate(), pickle.dumps(np.random.get_state())
    yield
    if random.getstate() == seeded[0]:
        random.setstate(python)
    if pickle.dumps(np.random.get_state()) == seeded[1]:
        np.random.set_state(numpy)
