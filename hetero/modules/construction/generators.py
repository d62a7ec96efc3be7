"""The global random generators of torch, Python and NumPy, from which a module may draw."""

import contextlib
import hashlib
import pickle
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch

# Initializers draw from torch's one global generator, so only one build may run at a time.
generator_lock = threading.RLock()
DRAWN_AT_ONCE = 1 << 20  # a multiple of the 16 that torch draws together, so the numbers agree


@contextlib.contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    """Around the constructor of the module with this name. It seeds torch alone."""
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    with generator_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int.from_bytes(digest[:8], "little"))
        yield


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
