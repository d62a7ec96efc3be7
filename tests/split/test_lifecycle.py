"""Starting, ending and losing the workers of a split model."""

import copy
import gc
import os
import signal
import threading
import time

import psutil
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero import close, gather, workers
from hetero.errors import HeteroError, SpecError, UnavailableError, WorkerLostError
from tests.split.models import Does, FailsToArrive, Tied, mlp, process_id, sleep
from tests.split.oracle import assert_alike, gradients

pytestmark = pytest.mark.usefixtures("ray_cluster")


def is_gone(pid):
    try:
        return not psutil.wait_procs([psutil.Process(pid)], timeout=30)[1]
    except psutil.NoSuchProcess:
        return True


def test_remote_copies_a_module_and_keeps_to_its_own_type():
    plain = mlp()
    exact = copy.deepcopy(plain).double()
    proxy = hetero.remote(plain, dtype=torch.float64, fallback="cpu")
    parent = nn.Sequential(proxy).half()
    x = torch.randn(3, 4, requires_grad=True)
    with torch.autocast("cpu"):
        result = parent(x)
    assert_close(result, exact(x.double()).float(), rtol=0, atol=0)
    assert_close(torch.autograd.grad(result.sum(), x), torch.autograd.grad(plain(x).sum(), x))
    assert_close(proxy.state_dict(), exact.state_dict(), rtol=0, atol=0)
    assert {type(each) for each in plain.parameters()} == {nn.Parameter}

    with pytest.warns(UserWarning, match=r"original of the remote weight '0\.weight'"):
        torch.optim.SGD(plain.parameters()).step()

    (worker,) = workers(proxy)
    proxy.close()
    proxy.close()
    assert is_gone(worker["pid"])
    with pytest.raises(UnavailableError, match="closed"):
        proxy(x)
    with pytest.raises(UnavailableError, match="closed"):
        proxy.state_dict()


@pytest.mark.slow
def test_a_tie_that_remote_cut_is_refused_and_a_dropped_proxy_ends_its_actor():
    model = Tied()
    model.table = hetero.remote(model.table, "cpu")
    with pytest.raises(SpecError, match=r"copied the weight 'weight'.*hetero\.distribute"):
        hetero.Optimizer(model, torch.optim.SGD)
    (worker,) = workers(model)
    del model
    gc.collect()
    assert is_gone(worker["pid"])


def test_gather_gives_the_plain_model_back_with_its_new_weights():
    plain = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.BatchNorm1d(4), mlp())
    model = copy.deepcopy(plain)
    parameters = list(model.parameters())
    for each in (model, plain):
        each(torch.eye(4)).sum().backward()
    assert hetero.distribute(model, {"": "cpu"}) is model
    (worker,) = workers(model)
    for each in (model, plain):
        each(torch.eye(4)).square().sum().backward()
    hetero.Optimizer(model, torch.optim.SGD, lr=0.1).step()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()

    assert gather(model) is model
    assert is_gone(worker["pid"])
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [type(each) for each in model.modules()] == [type(each) for each in plain.modules()]
    assert vars(model).keys() == vars(plain).keys()
    assert_close((model.state_dict(), gradients(model)), (plain.state_dict(), gradients(plain)))
    assert_alike(copy.deepcopy(model), plain, lambda each, x: each(x))


def test_a_killed_worker_is_an_error_at_once_and_never_fresh_weights():
    model = hetero.distribute(nn.Sequential(Does(), nn.Linear(1, 1)), {"0": "cpu"})
    optimizer = hetero.Optimizer(model, torch.optim.SGD)
    pending = model[0].linear(torch.ones(4)).sum()
    threading.Timer(0.2, os.kill, (model[0](process_id), signal.SIGKILL)).start()
    started = time.monotonic()
    with pytest.raises(WorkerLostError, match=r"worker 'cpu' died.*weights went with it"):
        model[0](sleep, 60)
    assert time.monotonic() - started < 5
    for use in (pending.backward, optimizer.step, model.state_dict, lambda: gather(model)):
        with pytest.raises(WorkerLostError):
            use()
    close(model)


@pytest.mark.gpu
def test_a_module_computes_on_the_gpu_with_random_numbers_that_follow_the_seed():
    plain = Does()
    proxy = hetero.remote(plain, "cuda")
    assert proxy(lambda self, x: (x.device.type, self.linear.weight.is_cuda), torch.ones(1)) == (
        "cuda",
        True,
    )
    assert_alike(proxy, plain, lambda each, x: each.linear(x))
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws += [proxy(lambda self: torch.rand(8, device="cuda")).tolist() for _ in range(2)]
    assert draws[0] == draws[2] != draws[1] == draws[3]
    proxy.close()


@pytest.mark.slow
def test_a_hung_worker_is_an_error():
    proxy = hetero.remote(Does(), "cpu", timeout=1)
    with pytest.raises(WorkerLostError, match="hung for more than 1 s"):
        proxy(sleep, 60)
    proxy.close()


def test_a_failure_on_the_worker_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), FailsToArrive(4, 4))
    before = model(torch.ones(4))
    with pytest.raises(HeteroError, match=r"worker 'cpu'.*not here"):
        hetero.distribute(model, {"0": "cpu", "1": "cpu"})
    assert type(model[0]) is nn.Linear
    assert_close(model(torch.ones(4)), before)
