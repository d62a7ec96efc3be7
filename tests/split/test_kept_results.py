"""Results stay on their worker until they are read, and behave as plain tensors when they are."""

import copy
import gc
import io
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import ModuleError, WorkerLostError
from hetero.split.calling.proxies import splits_in
from hetero.split.results import kept_results
from tests.server import wait_until
from tests.split.oracle import gradients
from tests.split.stateful import DEVICE_MAP, WIDTH, History, count_held, decoder

ROWS = 256
BYTES = ROWS * WIDTH * 4


@pytest.fixture
def plain():
    return decoder()


@pytest.fixture(scope="module")
def shared(ray_cluster):
    model = hetero.distribute(decoder(), DEVICE_MAP, fallback="cpu")
    yield model
    model.close()


@pytest.fixture
def split(shared):
    shared.zero_grad()
    return shared


@pytest.fixture
def x():
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))


def driver_of(model):
    return splits_in(model)[0].workers.driver


def traffic(model):
    """The bytes to and from the caller, and between the workers."""
    readings = driver_of(model).workers.readings(10)
    links = [
        ("(caller)" in (source, target), link.bytes)
        for source, reading in readings.items()
        for target, link in reading.links.items()
    ]
    return np.array([sum(size for ours, size in links if ours is side) for side in (True, False)])


def held(model):
    gc.collect()
    return sum(driver_of(model).call_each(["cpu", "cuda"], count_held))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("new_state", [History, dict, lambda: {"mask": torch.ones(2)}])
def test_a_cache_never_crosses_and_hidden_states_go_from_worker_to_worker(
    split, plain, x, mode, new_state
):
    ours, theirs, steps = new_state(), new_state(), 6
    with mode():
        before = traffic(split)
        results = [split(x, ours) for _ in range(steps)]
        with_caller, between_workers = (traffic(split) - before) / steps / BYTES
        assert 1 <= with_caller < 1.6 and 1 <= between_workers < 1.1
        assert_close(results, [plain(x, theirs) for _ in range(steps)])
    assert_close(dict(ours.items()), dict(theirs.items()))


def test_gradients_between_blocks_stay_too(split, plain, x):
    before = traffic(split)
    split(x).sum().backward()
    assert (traffic(split) - before)[0] / BYTES < 3.6  # the input, the result and its gradient
    plain(x).sum().backward()
    assert_close(gradients(split), gradients(plain))


def crop(state):
    for key, value in list(state.items()):
        state[key] = value[:, :1]


def reorder(state):
    for key, value in list(state.items()):
        state[key] = value.flip(0)


def forget_one(state):
    state[1] = None


def swap(state):
    state[0], state[3] = state[3], state[0]


EDITS = [
    crop,
    reorder,
    forget_one,
    swap,
    lambda state: state[0].mul_(0.5),
    lambda state: state[3].data.add_(1),
    lambda state: state[2].detach().numpy().fill(2),
    lambda state: float(state[0].sum()),
    lambda state: time.sleep(0.12),
    *[lambda state: None] * 4,
]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("new_state", [History, dict])
def test_a_cache_that_the_caller_reads_and_changes_stays_right(split, plain, x, seed, new_state):
    outcomes = []
    for model in (split, plain):
        generator, state, results = random.Random(seed), new_state(), []
        with torch.no_grad():
            for _ in range(12):
                results.append(model(x[:32], state))
                generator.choice(EDITS)(state)
                state = copy.deepcopy(state) if generator.random() < 0.1 else state
                results.append(model(x[:32], state))
        outcomes.append((results, dict(state.items())))
    assert_close(*outcomes)


@pytest.mark.parametrize("worker", ["near", "far"])
def test_a_module_may_read_and_overwrite_what_another_made(split, plain, x, worker):
    outcomes = []
    for model in (split, plain):
        state, act = History(), getattr(model, worker)
        with torch.no_grad():
            model(x, state)
            kept = state[0]
            act(state, "look", 3)
            results = [act(state, what, 0) for what in ("look", "halve", "sum", "halve", "sum")]
            assert act(state, "give", 0) is kept and state[0] is kept
            outcomes.append((results, kept, model(x, state)))
    assert_close(*outcomes)


def test_backward_through_a_cache_reaches_earlier_calls(split, plain, x):
    outcomes = []
    for model in (split, plain):
        state, leaf = History(), x.clone().requires_grad_()
        model(leaf, state)
        hidden = model.blocks[0](leaf, state)
        result = model.blocks[2](hidden, state)
        hidden.retain_grad()  # after a worker has used it
        result.square().sum().backward()
        outcomes.append((result, hidden.grad, leaf.grad, gradients(model)))
    assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def test_a_failed_call_leaves_the_cache_as_it_was(split, plain, x):
    ours, theirs = History(), History()
    with torch.no_grad():
        split(x, ours), plain(x, theirs), split.near(ours, "look", 0)
        with pytest.raises(ModuleError, match="on purpose"):
            split.near(ours, "clear and fail", 0)
        assert_close(split(x, ours), plain(x, theirs))
        with pytest.raises(ModuleError, match="shape of an argument"):
            split.near(ours, "reshape", 0)


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def set_as_data(tensor):
    target = torch.zeros(1)
    target.data = tensor
    return target


USES = {
    "numpy": lambda y: torch.from_numpy(y.numpy()),
    "array": lambda y: torch.from_numpy(np.array(y.detach().numpy())),
    "list": lambda y: torch.tensor(y.tolist()),
    "asarray": lambda y: torch.asarray(y, dtype=torch.float64),
    "dlpack": torch.from_dlpack,
    "saved": saved_and_loaded,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "data": lambda y: y.data,
    "set as data": set_as_data,
    "parameter": lambda y: nn.Parameter(y) * 2,
    "text": lambda y: torch.tensor(list(repr(y).encode())),
    "traced": lambda y: torch.jit.trace(torch.sin, torch.ones(1))(y),
    "mapped": torch.vmap(torch.sum),
    "out": lambda y: torch.add(y, 1, out=y),
    "in a list": lambda y: torch.cat([y, y]),
    "memory": lambda y: torch.empty(0).set_(y.untyped_storage()),
    "shared": lambda y: y.share_memory_(),
}


@pytest.mark.parametrize("use", USES)
def test_every_use_of_a_result_sees_its_values(split, x, use):
    with torch.no_grad():
        result = split.blocks[0](x)
        assert_close(USES[use](result), USES[use](split.blocks[0](x).clone()))


def test_a_result_shares_its_memory_with_its_detached_self(split, x):
    result = split.blocks[0](x)
    detached = result.detach()
    detached.zero_()
    assert not result.any() and "grad_fn=<" in repr(result)
    assert_close(split.blocks[1](result), split.blocks[1](torch.zeros_like(x)))


def test_dropped_values_are_freed(split, x):
    wait_until(lambda: held(split) == 0)
    state = History()
    with torch.no_grad():
        for _ in range(20):
            split(x, state)
    assert 4 <= held(split) <= 8  # with a mirror on each worker, and the old entries in one
    wait_until(lambda: held(split) == 4)
    del state
    wait_until(lambda: held(split) == 0)
    result = split(x)
    assert result.sum() and held(split) == 4  # the activations of each call
    del result
    wait_until(lambda: held(split) == 0)


def test_results_that_pile_up_unused_stop_staying(split, x, monkeypatch):
    monkeypatch.setattr(kept_results, "MOST_UNUSED_BYTES", 3 * BYTES)
    wait_until(lambda: held(split) == 0)
    with torch.no_grad():
        results = [split.blocks[0](x) for _ in range(8)]
        assert held(split) == 3
        results = [each.cpu() for each in results]
        assert held(split) == 0
        results.append(split.blocks[0](x))
        assert held(split) == 1


def test_an_interrupted_call_leaves_nothing_behind(split, x):
    wait_until(lambda: held(split) == 0)
    signal.signal(signal.SIGUSR1, signal.default_int_handler)  # a background job ignores SIGINT
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
    with pytest.raises(KeyboardInterrupt), torch.no_grad():
        split.near({0: x}, "dawdle", 0)
    assert held(split) == 0


def test_workers_that_read_from_each_other_at_once_do_not_deadlock(split, plain, x):
    def run(model, order):
        state = History()
        with torch.no_grad():
            return [model(x, state, order=order).clone() for _ in range(10)]

    orders = [(0, 2, 1, 3), (2, 0, 3, 1)] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda order: run(split, order), orders))
    assert_close(results, [run(plain, order) for order in orders])


def test_a_loss_ends_a_peers_wait_and_closing_brings_results_home(ray_cluster, plain, x):
    model = hetero.distribute(decoder(), DEVICE_MAP, fallback="cpu")
    with torch.no_grad():
        lost, safe = model.blocks[0](x), [model.blocks[2](x) for _ in range(8)]
        pid = next(each["pid"] for each in hetero.workers(model) if each["name"] == "cpu")
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(0.3, os.kill, [pid, signal.SIGKILL]).start()
        with pytest.raises(WorkerLostError, match="'cpu'"):
            model.blocks[2](lost)
        with pytest.raises(WorkerLostError, match="'cpu'"):
            lost.sum()
        model.close()
        assert_close(safe, [plain.blocks[2](x)] * 8)
