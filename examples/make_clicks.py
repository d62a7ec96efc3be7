"""Generate a click log for clicks.yaml: `python examples/make_clicks.py clicks.tsv`.

It is made up, and laid out as real ones are: no header, tabs, empty cells, names for ids, and a
few sites and tags that make up most of the rows. Every seed describes the same sites and tags.
"""

import argparse
import math
import random
from itertools import accumulate
from pathlib import Path

SITES, TAGS, COUNTS = 20_000, 5_000, 13
SHARE_OF_GAPS = 0.2


class Vocabulary:
    """Names with Zipf's frequencies, each of which makes a click more or less likely."""

    def __init__(self, world: random.Random, size: int) -> None:
        self.effects = {f"{world.getrandbits(32):08x}": world.gauss(0, 1) for _ in range(size)}
        self._names = list(self.effects)
        self._weights = list(accumulate(rank**-1.1 for rank in range(1, len(self._names) + 1)))

    def draw(self, chance: random.Random, count: int) -> list[str]:
        return chance.choices(self._names, cum_weights=self._weights, k=count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    world, chance = random.Random("clicks"), random.Random(options.seed)
    sites, tags = Vocabulary(world, SITES), Vocabulary(world, TAGS)
    slopes = [world.gauss(0, 0.05) for _ in range(COUNTS)]
    with options.file.open("w") as file:
        for _ in range(options.rows):
            counts = [
                None if chance.random() < SHARE_OF_GAPS else int(chance.expovariate(0.2))
                for _ in slopes
            ]
            (site,), own_tags = sites.draw(chance, 1), tags.draw(chance, chance.randrange(6))
            logit = sites.effects[site] - 1
            logit += sum(slope * (each or 0) for slope, each in zip(slopes, counts, strict=True))
            logit += sum(map(tags.effects.__getitem__, own_tags)) / max(len(own_tags), 1)
            clicked = chance.random() < 1 / (1 + math.exp(-logit))
            cells = [int(clicked), *counts, site, "|".join(own_tags)]
            print(*("" if cell is None else cell for cell in cells), sep="\t", file=file)


if __name__ == "__main__":
    main()
