"""What crosses in a call to a module on a worker, with one-process PyTorch as the oracle."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.errors import ConversionError, ModuleError
from hetero.split.calling.proxies import location_of
from hetero.worker.worker import Worker
from tests.split.models import Cache, FailsToArrive, Pair, process_id
from tests.split.oracle import assert_alike, gradients

IDS = torch.tensor([1, 5, 1])


def test_there_is_one_actor_for_each_device(split):
    workers = {worker["declared_device"]: worker for worker in hetero.workers(split)}
    assert workers.keys() == {"cpu", "cuda"}
    assert len({os.getpid(), workers["cpu"]["pid"], workers["cuda"]["pid"]}) == 3
    assert split.does(process_id) == workers["cuda"]["pid"]
    assert "divided.layers.1" in workers["cpu"]["modules"]
    assert "divided.layers.0" in workers["cuda"]["modules"]


RUNS = {
    "modules on two workers and in the caller": lambda m, x: m.mlp(x),
    "plain data in": lambda m, x: m.mlp(x.detach()),
    "dropout and batch norm": lambda m, x: m.noisy(m.noisy(x)) * x,
    "a ModuleList, sliced and indexed": lambda m, x: m.stack(x),
    "nested keys": lambda m, x: m.divided(x),
    "a module with two names": lambda m, x: m.twice(x),
    "a child of a moved module": lambda m, x: m.does.linear(x),
    "a weight tied within a worker": lambda m, x: m.tied(IDS),
    "a weight tied to one in the caller": lambda m, x: m.half_tied(IDS),
    "a parent that reads its child's weight": lambda m, x: m.reads(x),
    "a nested result": lambda m, x: m.lstm(x)[1][0] + m.lstm(x)[0],
    "keyword arguments": lambda m, x: m.encoder(src=x, src_mask=torch.eye(5).bool()) * x,
    "a parametrization": lambda m, x: m.normed(x) @ m.normed.weight,
    "a weight that a hook computes": lambda m, x: m.hooked(m.hooked(x)),
    "sparse gradients": lambda m, x: m.sparse(IDS) + m.sparse.weight[0],
    "a checkpoint on the worker": lambda m, x: m.checkpointed(x, False),
    "a reentrant checkpoint on the worker": lambda m, x: m.checkpointed(x, True),
    "a checkpoint around the call": lambda m, x: m.checkpointing(x, False),
    "a reentrant checkpoint around the call": lambda m, x: m.checkpointing(x, True),
    "an ignored input": lambda m, x: m.does(lambda self, _: self.linear.bias * 2, x),
    "a result changed in place": lambda m, x: m.does.linear(x).relu_(),
    "a weight as an argument": lambda m, x: m.does(lambda self, w: self.linear(w), m.mlp[0].weight),
    "a weight as the result": lambda m, x: m.does(lambda self: self.linear.weight) @ x.T,
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_results_and_gradients_equal_those_of_one_process(split, plain, run):
    assert_alike(split, plain, run)


def test_nested_values_keep_their_classes_and_identity(split):
    def answer(self, pair, *, more):
        return {"pair": Pair(pair.first + 1, pair.label), "same": [pair.first, more], "none": None}

    x, more = torch.ones(2), {"size": 3}
    result = split.does(answer, Pair(x, "a"), more=more)
    assert result["pair"].label == "a"
    assert_close(result["pair"].first, x + 1)
    assert result["same"][0] is x
    assert result["same"][1] is more
    assert result["none"] is None


def test_a_tensor_changed_in_place_is_changed_for_the_caller_and_for_autograd(split, plain):
    def run(model, x):
        hidden = x * 2
        model.does(lambda self, h: h.mul_(self.linear.bias).relu_(), hidden[1:])
        return hidden

    assert_alike(split, plain, run)


def test_changes_that_raise_no_version_are_seen_too(split):
    def change(self, tensor, array, unchanged):
        tensor.data.add_(1)
        array[0] = 7

    tensor, array, unchanged = torch.zeros(2), np.zeros(2), torch.tensor([torch.nan])
    split.does(change, tensor, array, unchanged)
    assert (tensor.tolist(), array.tolist(), unchanged._version) == ([1, 1], [7, 0], 0)


def test_a_cache_object_is_updated_in_place(split, plain):
    def step(self, x, cache):
        cache.layers.append(self.linear(x + sum(cache.layers)))
        cache.seen += 1
        return cache

    def run(model, x):
        cache = Cache()
        layers = cache.layers
        for _ in range(3):
            assert model.does(step, x, cache=cache) is cache
        assert (cache.seen, len(layers)) == (3, 3)
        return layers[-1]

    assert_alike(split, plain, run)


def test_attributes_cross_in_both_directions(split, plain):
    def run(model, x):
        module = model.remembers
        module.settings["gain"] = 0.5
        module.hidden, sizes = torch.ones(4), module.sizes
        result = module(module(x)) + module.penalty  # the second call builds on the first's state
        assert sizes[-2:] == [5, 5]
        return result

    for _ in range(2):  # the second time, `penalty` is left over from a graph that is spent
        assert_alike(split, plain, run)


def test_each_submodule_has_its_own_train_flag(split, plain):
    x = torch.randn(6, 4)
    for change in (methodcaller("eval"), methodcaller("train"), lambda m: m.noisy[1].eval()):
        outcomes = []
        for model in (split, plain):
            torch.manual_seed(2)
            change(model)
            outcomes.append((model.noisy(x), model.noisy.state_dict()))
        assert_close(*outcomes)


def test_grad_modes_cross(split):
    def modes(self):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    assert split.does(modes) == (True, False)
    with torch.no_grad():
        assert split.does(modes) == (False, False)
        assert not split.mlp(torch.ones(4, requires_grad=True)).requires_grad
    with torch.inference_mode():
        x = torch.zeros(4)
        split.does(lambda self, x: x.add_(1), x)
        assert (split.does(modes), x.sum()) == ((False, True), 4)
        assert split.reads(x).shape == (4,)


def test_autocast_crosses(split, plain):
    def run(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            result = model.stack.layers[0](x)
        assert result.dtype == torch.bfloat16
        return result

    assert_alike(split, plain, run)


def test_hooks_at_any_depth_run_in_the_caller(split, plain):
    def run(model, x):
        seen = []
        with (
            model.noisy.register_forward_pre_hook(lambda _, args: args[0] + 1),
            model.noisy[0].register_forward_hook(lambda _, args, result: result.sin()),
            model.noisy[1].register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,)),
            model.noisy[2].register_forward_hook(lambda _, args, result: seen.append(args[0])),
        ):
            return model.noisy(x) * x + seen[0]

    assert_alike(split, plain, run)


def test_a_compiled_parent_calls_its_remote_children(split, plain):
    assert_alike(split, plain, lambda model, x: torch.compile(model.mlp, backend="eager")(x))


def test_frozen_weights_get_no_gradient(split, plain):
    for model in (split, plain):
        model.mlp[0].requires_grad_(False)
        model.mlp[2].bias.requires_grad = False
    assert_alike(split, plain, RUNS["plain data in"])
    assert not split.mlp[0](torch.ones(4)).requires_grad


def test_the_gradient_of_an_input_alone_leaves_the_weights_alone(split, plain):
    x = torch.randn(3, 4, requires_grad=True)
    assert_close(*[torch.autograd.grad(model.reads(x).sum(), x) for model in (split, plain)])
    assert set(gradients(split).values()) == {None}


def test_a_second_backward_needs_retain_graph(split, plain):
    losses = [model.stack.layers[0](torch.ones(4)).sum() for model in (split, plain)]
    for loss in losses:
        loss.backward(retain_graph=True)
        loss.backward()
    assert_close(gradients(split), gradients(plain))
    with pytest.raises(ModuleError, match=r"'stack\.layers\.0'.*retain_graph"):
        losses[0].backward()


def test_second_derivatives_are_refused(split):
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(ModuleError, match="second derivative"):
        torch.autograd.grad(split.does.linear(x).sum(), x, create_graph=True)


def test_activations_are_freed_with_the_outputs(split):
    weights = location_of(split.does).caller.weights
    gc.collect()
    before = weights.call(Worker.count_runs)
    kept, *dropped = [split.does.linear(torch.ones(4)) for _ in range(5)]
    assert weights.call(Worker.count_runs) == before + 5
    del dropped
    assert weights.call(Worker.count_runs) == before + 1
    kept.sum().backward()
    assert weights.call(Worker.count_runs) == before


def test_threads_get_their_own_answers(split, plain):
    rows = list(torch.randn(40, 4))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(split.mlp, rows)), [plain.mlp(row) for row in rows])


def test_a_failed_call_names_its_cause_and_the_next_one_works(split, plain):
    with pytest.raises(ModuleError, match=r"module 'mlp\.0' \(Linear\) on worker 'cpu'.*shapes"):
        split.mlp(torch.ones(3))
    with pytest.raises(ConversionError, match=r"module 'does'.*lock"):
        split.does(process_id, threading.Lock())
    with pytest.raises(ModuleError, match=r"module 'does'.*shape of an argument"):
        split.does(lambda self, x: x.unsqueeze_(0), torch.ones(2))
    assert_alike(split, plain, RUNS["plain data in"])


def test_a_change_of_mode_outlives_a_call_that_never_arrived(split):
    assert split.does(lambda self: self.training)
    with pytest.raises(ModuleError, match="not here"):
        split.eval().does(process_id, FailsToArrive(1, 1))
    assert not split.does(lambda self: self.training)


def test_a_result_that_cannot_cross_is_named(split):
    with pytest.raises(ConversionError, match=r"module 'does' \(Does\) returned or kept.*lock"):
        split.does(lambda self: threading.Lock())


def test_a_submodule_replaced_after_the_split_is_refused(split):
    linear, split.does.linear = split.does.linear, torch.nn.Identity()
    with pytest.raises(ModuleError, match=r"'does\.linear' was added, removed or replaced"):
        split.does(process_id)
    split.does.linear = linear
    assert split.does(process_id) != os.getpid()
