import random
from collections import OrderedDict, deque
from types import SimpleNamespace

import pytest

from hetero.split.sharing.changes import Fingerprint, Snapshot


class Slotted:
    __slots__ = ("a", "b")


def change(target, generator):
    value, key = generator.choice([1, 1.0, True, None, "a", (1,)]), generator.choice("ab")
    removes = generator.random() < 0.4
    if isinstance(target, list | deque):
        target.pop() if removes and target else target.append(value)
    elif isinstance(target, set):
        target.discard(key) if removes else target.add(key)
    elif isinstance(target, dict):
        target.pop(key, None) if removes else target.update({key: value})
    elif removes and hasattr(target, key):
        delattr(target, key)
    else:
        setattr(target, key, value)


@pytest.mark.parametrize("seed", range(5))
def test_a_fingerprint_suspects_every_object_that_a_snapshot_sees_change(seed):
    generator = random.Random(seed)
    objects = [kind() for kind in (list, list, deque, set, dict, OrderedDict, SimpleNamespace)]
    fingerprint = Fingerprint(objects)
    for _ in range(500):
        assert not fingerprint.suspects()
        snapshot = Snapshot(objects)
        touched = generator.choices(objects, k=2)
        for target in touched:
            change(target, generator)
        changed = [each for each, _ in snapshot.changes()]
        assert set(map(id, changed)) <= set(map(id, fingerprint.suspects()))
        fingerprint.update(touched)


def test_a_fingerprint_sees_a_value_move_to_another_slot():
    slotted = Slotted()
    slotted.a = 1
    fingerprint = Fingerprint([slotted])
    del slotted.a
    slotted.b = 1
    assert fingerprint.suspects() == [slotted]
