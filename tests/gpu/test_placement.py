"""A recommender whose table is too large for the memory allowed, placed and profiled on a card.

On the CPU the same choices are made, and the GPU worker runs on the fallback.
"""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import hetero
from hetero.data import TableOptions
from hetero.errors import PlacementError
from hetero.spec import load_spec
from hetero.tuning.profiling import profile_spec
from hetero.tuning.sample import Sample

ROWS, WIDTH = 100_000, 256


def recommender(rows=ROWS, device="auto", **fields):
    table = {"num_embeddings": rows, "embedding_dim": WIDTH, "sparse": True}
    dense = {"in_features": WIDTH, "out_features": 4 * WIDTH}
    return {
        "inputs": {"id": {"dtype": "int64", "shape": [-1]}},
        "modules": [
            {"name": "table", "type": "Embedding", "args": table, "device": device},
            {"name": "dense", "type": "Linear", "args": dense, "device": device},
        ],
        **fields,
    }


def test_the_table_leaves_the_card_and_the_profile_times_each_kind(ray_cluster, device, tmp_path):
    has_gpu, ids = device == "cuda", torch.arange(0, ROWS, 97)
    spec = load_spec(recommender(max_memory={"cuda": "50MiB"}, fallback=None if has_gpu else "cpu"))
    (data := tmp_path / "ids.csv").write_text("\n".join(["id", *map(str, ids.tolist())]))

    def start(spec):
        pipeline = hetero.Pipeline(spec, in_process=not has_gpu)
        weights = pipeline.state_dict()
        rows = weights["table.weight"][ids]
        expected = functional.linear(rows, weights["dense.weight"], weights["dense.bias"])
        assert_close(pipeline.submit({"id": ids}).result()["dense"], expected, atol=1e-2, rtol=1e-2)
        return pipeline

    sample = Sample(spec, spec.outputs, data, TableOptions())
    options = {"size": 512, "seconds": 2 if has_gpu else 0.1, "trains": False, "has_gpu": has_gpu}
    profile, plan = profile_spec(spec, sample, start, **options)
    assert [choice.device for choice in plan.choices] == ["cpu", "cuda"]
    assert [stage.device for stage in profile.stages] == ["cpu", device]
    assert set(profile.modules[1].seconds) == {"cpu", device}


@pytest.mark.gpu
def test_what_exceeds_the_cards_real_memory_is_refused(ray_cluster):
    too_many = torch.cuda.get_device_properties(0).total_memory // (4 * WIDTH) + 1
    with pytest.raises(PlacementError, match=r"worker 'cuda' needs.*'table'.*GiB free"):
        hetero.Pipeline(recommender(too_many, "cuda"))
    assert hetero.plan(recommender()).choices[1].device == "cuda"
