"""Write made-up ratings for recommender.yaml: `python examples/make_ratings.py ratings.csv`.

Users are more or less generous, items better or worse, and each has a taste that the other may
share. The ids are spread over the whole of both tables, of which training touches only these rows.
"""

import argparse
import csv
import random
from pathlib import Path

USER_IDS, ITEM_IDS = 1_000_000, 100_000
USERS, ITEMS = 300, 100
NOISE = 0.2


def traits(chance: random.Random, ids: int, count: int) -> list[tuple[int, float, float]]:
    """An id, a bias and a taste for each."""
    chosen = chance.sample(range(ids), count)
    return [(id_, chance.gauss(0, 0.6), chance.gauss(0, 0.6)) for id_ in chosen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    users, items = traits(chance, USER_IDS, USERS), traits(chance, ITEM_IDS, ITEMS)
    with options.file.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["user", "item", "rating"])
        for _ in range(options.rows):
            user, generosity, taste = chance.choice(users)
            item, quality, flavour = chance.choice(items)
            stars = 3 + generosity + quality + taste * flavour + chance.gauss(0, NOISE)
            writer.writerow([user, item, round(min(5, max(1, stars)), 1)])


if __name__ == "__main__":
    main()
