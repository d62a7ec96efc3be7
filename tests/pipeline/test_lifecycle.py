"""Starting, refusing to start, and leaving nothing behind."""

import gc
import json
import time

import psutil
import pytest
import ray
import torch
from ray.util.placement_group import placement_group_table
from safetensors.torch import save_file
from torch.testing import assert_close

import hetero
from hetero.errors import InputError, PlacementError, UnavailableError

LINEAR = {"type": "Linear", "args": {"in_features": 2, "out_features": 2}}


def chain(*places, **fields):
    modules = [{"name": f"m{number}"} | LINEAR | place for number, place in enumerate(places)]
    return {"name": "chain", "inputs": {"x": {"dtype": "float32"}}, "modules": modules} | fields


def reservations():
    return {id for id, group in placement_group_table().items() if group["state"] != "REMOVED"}


@pytest.fixture(autouse=True)
def nothing_stays_reserved(ray_cluster):
    before = reservations()
    yield
    assert ray.is_initialized()
    assert reservations() <= before


def test_five_workers_start_and_placement_does_not_change_the_weights(tmp_path):
    trace = tmp_path / "trace.json"
    with hetero.Pipeline(chain(*({"worker": f"w{n}"} for n in range(5))), trace=trace) as spread:
        weights, output = spread.state_dict(), spread(torch.ones(1, 2))["m4"]
        output.sum().backward()
        with pytest.warns(UserWarning, match="'chain' has gradients .* use hetero.Optimizer"):
            torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
        pids = {worker["pid"] for worker in spread.workers()}
    assert len(pids) == 5
    assert not any(map(psutil.pid_exists, pids))
    with pytest.raises(UnavailableError, match="'chain' is closed"):
        spread(x=torch.ones(1, 2))

    events = json.loads(trace.read_text())["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert tracks == {"(caller)", "w0", "w1", "w2", "w3", "w4"}
    spans = sorted((event for event in events if event["ph"] == "X"), key=lambda each: each["ts"])
    assert [span["name"] for span in spans if span["name"].startswith("stage")] == [
        *(f"stage {number} forward" for number in range(5)),
        *(f"stage {number} backward" for number in reversed(range(5))),
    ]

    together = hetero.Pipeline(chain(*[{}] * 5))
    assert_close((together.state_dict(), together(x=[[1, 1]])["m4"]), (weights, output))
    before = len(reservations())
    del together  # dropping it closes it
    gc.collect()
    give_up = time.monotonic() + 60
    while len(reservations()) == before and time.monotonic() < give_up:
        time.sleep(0.05)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_with_no_gpu_names_the_fallback():
    with pytest.raises(PlacementError, match="fallback: cpu"):
        hetero.Pipeline(chain({"device": "cuda"}))


@pytest.mark.slow
def test_a_start_that_fails_late_frees_its_actors(tmp_path):
    save_file({"m0.weight": torch.zeros(3, 3)}, tmp_path / "wrong.safetensors")
    with pytest.raises(InputError, match=r"'m0.weight' has shape \[3, 3\] in .*wrong.safetensors"):
        hetero.Pipeline(chain({}, weights=str(tmp_path / "wrong.safetensors")))
