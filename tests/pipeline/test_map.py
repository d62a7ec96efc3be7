import os
import signal
import time
from itertools import count, islice

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import hetero
from hetero.errors import InputError, ModuleError
from hetero.pipeline.running import streaming


class Uneven(nn.Module):
    """It sleeps for its first value, and says when and where it ran."""

    def forward(self, x):
        started = time.monotonic()
        if x[0, 0] < 0:
            raise ValueError("negative")
        time.sleep(float(x[0, 0]))
        return {"y": x * 2, "span": [os.getpid(), started, time.monotonic()]}


@pytest.fixture(scope="module")
def pipeline(ray_cluster):
    spec = {
        "name": "uneven",
        "inputs": {"x": {"shape": [-1, -1]}},
        "modules": [{"name": "m", "type": f"{__name__}:Uneven"}],
        "outputs": ["m.y", "m.span"],
        "workers": {"cpu": {"replicas": 2}},
    }
    with hetero.Pipeline(spec) as pipeline:
        yield pipeline


def numbered(seconds):
    return [{"x": torch.tensor([[each, float(number)]])} for number, each in enumerate(seconds)]


def numbers_of(results):
    return [int(each["m.y"][0, 1]) // 2 for each in results]


def test_results_come_in_order_while_later_batches_pass_a_slow_one(pipeline):
    results = list(pipeline.map(numbered([1.0] + [0.0] * 30)))
    assert numbers_of(results) == list(range(31))
    (slow_pid, _, slow_end), *others = (each["m.span"] for each in results)
    assert sum(pid != slow_pid and end < slow_end for pid, _, end in others) > 4


def test_it_takes_what_loaders_and_datasets_give(pipeline):
    x = torch.rand(10, 2) / 100
    sources = [
        DataLoader(TensorDataset(x, torch.arange(10)), batch_size=4),
        DataLoader([{"x": row, "id": "a"} for row in x], batch_size=4),
        x.split(3),
        [{"x": x.numpy(), "id": np.arange(10)}],
        pa.table({"x": x.tolist(), "id": range(10)}).to_batches(4),
    ]
    for source in sources:
        assert_close(torch.cat([each["m.y"] for each in pipeline.map(source)]), x * 2)
    assert list(pipeline.map([])) == []


def test_a_source_may_reuse_its_tensor(pipeline):
    x = torch.zeros(1, 2)
    source = (x.copy_(torch.tensor([0.01, number])) for number in range(80))
    assert numbers_of(pipeline.map(source)) == list(range(80))


def test_an_endless_source_is_read_only_as_far_as_the_bytes_allow(pipeline, monkeypatch):
    monkeypatch.setattr(streaming, "MOST_BYTES", 4 << 20)
    taken = count()
    results = pipeline.map(torch.zeros(1, 1 << 18) for _ in taken)
    assert len(list(islice(results, 10))) == 10
    results.close()
    assert next(taken) <= 13
    assert pipeline.submit(*numbered([0.0])).result()["m.y"].shape == (1, 2)


def test_an_error_comes_in_its_turn(pipeline):
    def broken():
        yield from numbered([0.05, 0.0])
        raise KeyError("the source")

    cases = [(broken(), KeyError), (numbered([0.05, 0.0, -1.0]), ModuleError)]
    for source, error in [*cases, ([*numbered([0.05, 0.0]), {"y": 1}], InputError)]:
        results = pipeline.map(source)
        assert numbers_of(islice(results, 2)) == [0, 1]
        with pytest.raises(error):
            next(results)
    results = pipeline.map([*numbered([-1.0]), {}, *numbered([0.0])], return_exceptions=True)
    assert list(map(type, results)) == [ModuleError, InputError, dict]


@pytest.mark.slow
def test_a_lost_workers_batches_are_repeated(pipeline):
    results = pipeline.map(numbered([0.02] * 40))
    first = next(results)
    os.kill(first["m.span"][0], signal.SIGKILL)
    assert numbers_of([first, *results]) == list(range(40))
