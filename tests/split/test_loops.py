"""A loop that only chains blocks is one call for each worker, and any other loop stays right."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import ModuleError
from hetero.split.calling import loops
from hetero.split.calling.caller import ModuleCaller

ONE_WORKER = {"blocks": "cpu"}
TWO_WORKERS = {"blocks": "cpu", "blocks.2": "cuda", "blocks.3": "cuda"}


class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.calls = 0

    def forward(self, x, shift=0, log=None):
        self.calls += 1
        result = nn.functional.dropout(super().forward(x)) + shift
        if log is not None:
            log.append(result)
        return result


class Noises:
    def __getitem__(self, index):
        return torch.rand(4)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.kinds = ["even", "odd"] * 2

    def chain(self, x, log):
        for block in self.blocks:
            x = block(x, 1, log=log)
        return x

    def sliced_chain(self, x, log):
        options = {"log": log}
        for block in self.blocks[: self.blocks[0].in_features]:
            x = block(x, **options)
        return x

    def enumerated_chain(self, x, log):
        shifts = {"even": 1.5, "odd": torch.ones(4)}
        for index, block in enumerate(self.blocks):
            x = block(x, shifts[self.kinds[index]], log if self.training else None)
        return x

    def looks_up_what_changes(self, x, log):
        log.append(x)
        for block in self.blocks:
            x = block(x, log[-1], log)
        return x

    def residual(self, x, log):
        for block in self.blocks:
            x = block(x, x)
        return x

    def reads_between(self, x, log):
        for block in self.blocks:
            x = block(x, len(log), log)
        return x

    def two_statements(self, x, log):
        for block in self.blocks:
            x = block(x)
            log.append(x)
        return x

    def another_target(self, x, log):
        for block in self.blocks:
            result = block(x)
        return result

    def uses_the_last_block(self, x, log):
        for block in self.blocks:
            x = block(x)
        return x @ block.weight

    def within_try(self, x, log):
        try:
            for block in self.blocks:
                x = block(x)
        except ValueError:
            log.append(x)
        return x

    def reads_a_property(self, x, log):
        for block in self.blocks:
            x = block(x, self._noise)
        return x

    def indexes_own_code(self, x, log):
        noises = Noises()
        for index, block in enumerate(self.blocks):
            x = block(x, noises[index])
        return x

    @property
    def _noise(self):
        return torch.rand(4)

    def through_a_comprehension(self, x, log):
        for block in [nn.Sequential(inner, nn.Tanh()) for inner in self.blocks]:
            x = block(x)
        return x


def stack():
    torch.manual_seed(0)
    return Stack()


@pytest.fixture
def calls(monkeypatch):
    counts, call = Counter(), ModuleCaller.call

    def counting(self, *arguments):
        counts[self.weights.address] += 1
        return call(self, *arguments)

    monkeypatch.setattr(ModuleCaller, "call", counting)
    return counts


@pytest.fixture(params=[ONE_WORKER, TWO_WORKERS], ids=["one worker", "two workers"])
def model(request):
    model = hetero.distribute(stack(), request.param, fallback="cpu", in_process=True)
    yield model
    model.close()


def outcome(model, method):
    torch.manual_seed(1)
    result = getattr(model, method)(torch.ones(2, 4), log := [])
    return result, log, [block.calls for block in model.blocks], torch.rand(1)


@pytest.mark.parametrize("method", [name for name in vars(Stack) if not name.startswith("_")])
@torch.no_grad()
def test_only_a_chain_runs_on_the_worker_and_every_loop_gives_torchs_answer(model, calls, method):
    plain = stack()
    for _ in range(2):  # a loop that looks things up first runs block by block
        calls.clear()
        assert_close(outcome(model, method), outcome(plain, method))
    assert calls.total() == (len(calls) if "chain" in method else 4)


@torch.no_grad()
def test_a_block_that_begins_to_change_a_later_ones_argument_is_refused_once(model):
    def run(model, is_logged):
        torch.manual_seed(1)
        x, log = torch.ones(4), [0]
        target = log if is_logged else None
        for block in model.blocks:
            x = block(x, log[-1], target)
        return x

    loops._chains_in.cache_clear()
    run(model, False)
    with pytest.raises(ModuleError, match="changed what its loop looks up"):
        run(model, True)
    assert_close(run(model, True), run(stack(), True))


@torch.no_grad()
def test_a_hook_on_a_block_still_runs_in_the_caller(model):
    plain = stack()
    for hooked in (model, plain):
        hooked.blocks[1].register_forward_hook(lambda _, args, result: result.sin())
    assert_close(outcome(model, "chain"), outcome(plain, "chain"))


@torch.no_grad()
def test_an_error_names_its_own_block(model):
    model.blocks[3].calls = None
    with pytest.raises(ModuleError, match=r"module 'blocks\.3' \(Block\)"):
        outcome(model, "chain")


def test_with_gradients_each_block_is_a_call(model, calls):
    assert_close(outcome(model, "chain"), outcome(stack(), "chain"))
    assert calls.total() == 4


def test_a_divided_sequential_chains_and_is_plain_again_afterwards(calls):
    plain = nn.Sequential(*[nn.Linear(4, 4) for _ in range(5)])
    device_map = {"0": "cpu", "1": "cpu", "2": "cuda", "3": "cuda"}
    model = hetero.distribute(copy.deepcopy(plain), device_map, fallback="cpu", in_process=True)
    with torch.no_grad():
        assert_close(model(torch.ones(4)), plain(torch.ones(4)))
    assert calls == {"cpu": 1, "cuda": 1}
    assert type(pickle.loads(pickle.dumps(model[4:]))) is nn.Sequential
    assert type(hetero.gather(model)) is nn.Sequential
