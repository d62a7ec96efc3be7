from pathlib import Path

from tests.released.surface import surface


def test_nothing_that_was_released_is_lost():
    released = Path(__file__).with_name("surface.txt").read_text().splitlines()
    assert sorted({*released} - surface()) == []
