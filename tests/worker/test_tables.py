"""Updates by rows, snapshots of changed rows, and schedules: each against plain torch."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

from hetero.errors import ConflictError, ModuleError
from hetero.spec import ModuleOptimizerSpec, ScheduleSpec
from hetero.worker.state import changed_rows
from hetero.worker.state.changed_rows import ChangedRows
from hetero.worker.state.weights import Weights
from hetero.worker.training.lr_schedule import Schedule
from hetero.worker.training.optimizers import Optimizers
from hetero.worker.training.table_threads import side_by_side


class Learner:
    def __init__(self, kind="Adagrad", dtype=torch.float32, **args):
        torch.manual_seed(0)
        self.table = nn.Embedding(200, 5, sparse=True, dtype=dtype)
        self.plain = copy.deepcopy(self.table)
        self.oracle = getattr(torch.optim, kind)(self.plain.parameters(), **args)
        weights = Weights({"table": self.table})
        self.changes = ChangedRows(weights)
        self.changes.reset()
        specs = {"table.weight": ModuleOptimizerSpec(type=kind, args=args)}
        self.optimizers = Optimizers(weights.trainable(), specs, None, self.changes)

    def step(self, ids):
        gradient = torch.randn(len(ids), 5, dtype=self.table.weight.dtype)
        for table in (self.table, self.plain):
            table.zero_grad()
            table(ids).backward(gradient)
        self.optimizers.update(["table.weight"], 0)
        self.oracle.step()

    def state(self):
        tensors = {"table.weight": self.table.weight, **self.optimizers.state().tensors}
        return {name: each.clone().detach() for name, each in tensors.items() if each.dim()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("kind", "args"),
    [
        ("SGD", {"lr": 0.1, "maximize": True}),
        ("SGD", {"lr": 0.1, "momentum": 0.9}),
        ("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.3}),
        ("SparseAdam", {"lr": 0.1, "betas": (0.8, 0.9)}),
    ],
    ids=str,
)
def test_an_update_is_torchs(kind, args, dtype):
    learner = Learner(kind, dtype, **args)
    for count in (300, 0, 1, 40):
        learner.step(torch.randint(60, (count,)))
    assert_close(learner.table.weight, learner.plain.weight)
    state = learner.optimizers.state().tensors
    for entry, value in learner.oracle.state[learner.plain.weight].items():
        if not isinstance(value, torch.Tensor):
            assert state[f"table.weight/{entry}:number"] == value
        elif not value.is_sparse:
            assert_close(state[f"table.weight/{entry}"], value)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


def test_an_error_on_any_thread_is_raised(two_threads):
    both = threading.Barrier(2, timeout=30)

    def job():
        both.wait()
        if threading.current_thread().name.startswith("hetero-tables"):
            raise MemoryError

    with pytest.raises(MemoryError):
        side_by_side([job, job])


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "SparseAdam"])
def test_tables_that_are_updated_together_get_torchs_very_bits(kind, two_threads):
    torch.manual_seed(0)
    widths = enumerate([32, 32, 5, 32, 5, 8])
    own = nn.ModuleDict({f"t{n}": nn.Embedding(3000, width, sparse=True) for n, width in widths})
    plain, args = copy.deepcopy(own), {"lr": 0.1} | ({"lr_decay": 0.2} if kind == "Adagrad" else {})
    oracle, weights = getattr(torch.optim, kind)(plain.parameters(), **args), Weights(dict(own))
    specs = dict.fromkeys(weights.trainable(), ModuleOptimizerSpec(type=kind, args=args))
    optimizers = Optimizers(weights.trainable(), specs, None, ChangedRows(weights))
    for step in range(4):
        own.zero_grad()
        plain.zero_grad()
        for name in list(own)[step % 2 :]:  # so that their counts of steps differ
            count = 0 if (step, name) == (2, "t1") else 2500
            ids = torch.randperm(3000)[:count] if kind == "SGD" else torch.randint(3000, (count,))
            gradient = torch.randn(count, own[name].embedding_dim)
            own[name](ids).backward(gradient)
            plain[name](ids).backward(gradient)
        optimizers.update(specs, step, side_by_side)
        oracle.step()
    assert_close(own.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("since_base", [False, True])
def test_a_snapshot_has_the_changed_rows_as_they_were_when_it_began(monkeypatch, since_base):
    monkeypatch.setattr(changed_rows, "_BLOCK_BYTES", 200)
    learner = Learner("SparseAdam")
    learner.step(torch.arange(150, 160))
    learner.optimizers.freeze_changes(False)
    while learner.changes.next_blocks():
        pass
    learner.step(torch.arange(100))
    expected, seen = learner.state(), []
    assert learner.optimizers.freeze_changes(since_base).keys() == expected.keys()
    while blocks := learner.changes.next_blocks():
        for block in blocks:
            seen += (rows := block.pop("rows")).tolist()
            assert_close(block, {k: v[rows] for k, v in expected.items()}, rtol=0, atol=0)
        learner.step(torch.randint(140, (6,)))
    assert sorted(seen) == [*range(100), *range(150, 160 if since_base else 150)]


@pytest.mark.parametrize(
    "write", [lambda weight: weight.data.mul_(2), lambda weight: weight.detach()[3].zero_()]
)
def test_a_table_that_other_code_writes_to_is_not_kept_by_rows(write):
    learner = Learner()
    learner.step(torch.arange(5))
    assert learner.optimizers.freeze_changes(False)
    write(learner.table.weight)
    with pytest.raises(ConflictError):
        learner.changes.next_blocks()
    learner.step(torch.arange(5))
    assert not learner.optimizers.freeze_changes(True)
    assert not learner.changes.next_blocks()


def test_a_table_that_a_fused_optimizer_updates_whole_is_not_kept_by_rows():
    learner = Learner("SGD", lr=0.1, fused=True)
    learner.table.weight.grad = torch.ones(200, 5)  # as where a dense layer is tied to it
    learner.optimizers.update(["table.weight"], 0)
    assert not learner.optimizers.freeze_changes(True)


def test_a_schedule_is_torchs_from_any_step():
    args = {"max_lr": 0.5, "total_steps": 10}
    spec = ScheduleSpec(type="OneCycleLR", args=args, warmup_steps=4)
    schedule = Schedule(ModuleOptimizerSpec(type="Adam"), spec)
    plain = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    scheduler, expected = lr_scheduler.OneCycleLR(plain, **args), []
    for _ in range(10):
        expected.append((plain.param_groups[0]["lr"], plain.param_groups[0]["betas"]))
        plain.step()
        scheduler.step()
    expected[:0] = [(expected[0][0] * step / 4, expected[0][1]) for step in (1, 2, 3, 4)]
    for step in (*range(14), 9, 2, 13):
        settings = schedule.settings_at(step)
        assert (settings["lr"], settings["betas"]) == expected[step]
    with pytest.raises(ModuleError, match="OneCycleLR"):
        schedule.settings_at(30)
