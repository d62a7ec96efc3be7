"""Random graphs, placements and types. Many go into one spec, since actors are slow to start."""

import random

from tests.pipeline.modules import own

WIDTH = 4
PLACES = [
    {"device": "cpu"},
    {"device": "cuda"},
    {"device": "cpu", "worker": "side"},
    {},
]


def random_graph(seed, dtypes):
    """Input names, modules and a few of the values. Every value is rows × WIDTH."""
    rng = random.Random(seed)
    inputs = [f"g{seed}_in{number}" for number in range(rng.randint(1, 3))]
    values, modules = list(inputs), []

    def add(kind, sources, **args):
        module = {"name": f"g{seed}_m{len(modules)}", "type": kind, "inputs": sources, "args": args}
        if dtype := rng.choice(dtypes):
            module["dtype"] = dtype
        modules.append(module | rng.choice(PLACES))
        return module["name"]

    for _ in range(rng.randint(3, 10)):
        a, b = rng.choice(values[-3:]), rng.choice(values)
        match rng.randrange(10):
            case 0 | 1 | 2:
                values.append(add("Linear", [a], in_features=WIDTH, out_features=WIDTH))
            case 3:
                values.append(add("Tanh", [a]))
            case 4:
                values.append(add("ReLU", [a], inplace=True))
            case 5:
                values.append(add(rng.choice(["Add", "Mul"]), [a, b]))
            case 6:
                halves = add(own("Halves"), [a])
                values += [f"{halves}.sine", f"{halves}.cosine"]
            case 7:
                chunks = add("Chunk", [a], chunks=2, dim=1)
                values.append(add("Concat", [f"{chunks}.1", f"{chunks}.0"], dim=1))
            case 8:
                values.append(add(own("First"), [a, b]))
            case 9:
                values.append(add(own("DoubleInPlace"), [a]))
    return inputs, modules, list(dict.fromkeys([values[-1], *rng.sample(values, 2)]))


def spec_of(graphs, **fields):
    return {
        "name": "random",
        "dtype": "float64",
        "fallback": "cpu",
        "inputs": {
            name: {"dtype": "float64", "shape": [-1, WIDTH]}
            for inputs, _, _ in graphs
            for name in inputs
        },
        "modules": [module for _, modules, _ in graphs for module in modules],
        "outputs": [output for _, _, outputs in graphs for output in outputs],
    } | fields
