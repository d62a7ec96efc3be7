"""Draw pictures for shapes.yaml, a folder for each class: `python examples/make_shapes.py DIR`."""

import argparse
import random
from pathlib import Path

from PIL import Image, ImageDraw

CORNERS = {"circle": 60, "square": 4, "triangle": 3}
SIDE = 96


def draw(corners: int, chance: random.Random) -> Image.Image:
    """A dark shape on a light ground, of any colour, place, size and angle."""
    light, dark = (tuple(chance.randrange(low, low + 100) for _ in "rgb") for low in (156, 0))
    picture = Image.new("RGB", (SIDE, SIDE), light)
    x, y = (SIDE * chance.uniform(0.42, 0.58) for _ in "xy")
    circle = x, y, SIDE * chance.uniform(0.22, 0.34)
    ImageDraw.Draw(picture).regular_polygon(circle, corners, chance.uniform(0, 360), dark)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--each", type=int, default=32, help="pictures of each class")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    for name, corners in CORNERS.items():
        (options.folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(options.each):
            draw(corners, chance).save(options.folder / name / f"{number:04}.png")


if __name__ == "__main__":
    main()
