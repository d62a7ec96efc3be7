"""A split model that is asked to goes back to a snapshot when it loses a worker."""

import copy
import os
import signal

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import SpecError, UnavailableError, WorkerLostError


def make_optimizers(model, make):
    weights = list(model.parameters())
    return [
        make(weights[::2], torch.optim.Adam, lr=0.01),
        make(weights[1::2], torch.optim.SGD, lr=0.01, momentum=0.9),
    ]


def take_step(model, optimizers, step, before_the_last=lambda: None):
    for optimizer in optimizers:
        optimizer.zero_grad()
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
    model(x).square().mean().backward()
    optimizers[0].step()
    before_the_last()
    optimizers[1].step()


@pytest.mark.slow
def test_training_ends_with_the_plain_models_weights(ray_cluster):
    """The kill falls between two optimizers' steps, and a step after the last snapshot."""
    moved = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
    plain = nn.Sequential(nn.Linear(4, 4), moved, nn.Linear(4, 1))
    model = copy.deepcopy(plain)
    hetero.distribute(model, {"1": "cpu"}, snapshot_every=2)
    for each in (plain, model):  # changes that a new worker has to catch up with
        each.double()
        each[1][2].p = 0.5
    optimizers = make_optimizers(plain, lambda weights, kind, **options: kind(weights, **options))
    torch.manual_seed(0)
    for step in range(6):
        take_step(plain, optimizers, step)

    optimizers, pids = make_optimizers(model, hetero.Optimizer), [hetero.workers(model)[0]["pid"]]
    torch.manual_seed(0)
    for step in range(3):
        take_step(model, optimizers, step)
    with pytest.raises(WorkerLostError, match="snapshot of step 2") as caught:
        take_step(model, optimizers, 3, lambda: os.kill(pids[0], signal.SIGKILL))
    for step in range(caught.value.step, 6):
        take_step(model, optimizers, step)
    assert hetero.workers(model)[0]["pid"] not in pids
    assert_close(hetero.gather(model).state_dict(), plain.state_dict())


def train_in_turn(model, make, start_of_second, lose=lambda step: None):
    """As a GAN does: neither network has a gradient when the other takes its step."""
    optimizers = [make(each, torch.optim.Adam, lr=0.1) for each in model]
    step = 0
    while step < 5:
        try:
            for number in range(1 + (step >= start_of_second)):
                optimizers[number].zero_grad()
                model[number](torch.full((2, 4), float(step))).square().mean().backward()
                optimizers[number].step()
                lose(step)
            step += 1
        except WorkerLostError as error:
            step = error.step


@pytest.mark.parametrize(("start_of_second", "lost_at"), [(0, {0}), (0, {3}), (2, {3})])
def test_optimizers_that_take_turns_lose_no_update(ray_cluster, start_of_second, lost_at):
    plain, pending = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), set(lost_at)
    model = hetero.distribute(copy.deepcopy(plain), {"0": "cpu", "1": "cpu"}, snapshot_every=1)

    def lose(step):
        if step in pending:
            pending.clear()
            os.kill(hetero.workers(model)[0]["pid"], signal.SIGKILL)

    train_in_turn(plain, lambda e, kind, **args: kind(e.parameters(), **args), start_of_second)
    train_in_turn(model, hetero.Optimizer, start_of_second, lose)
    assert_close(hetero.gather(model).state_dict(), plain.state_dict())


@pytest.mark.parametrize("every", [0, True, "1"])
def test_the_interval_is_a_number_of_steps(every):
    with pytest.raises(SpecError, match="snapshot_every is"):
        hetero.distribute(nn.Linear(1, 1), {"": "cpu"}, snapshot_every=every)


class Annealed(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.steps, self.temperature = 0, 1.0

    def forward(self, x):
        self.steps += 1
        return nn.functional.dropout(super().forward(x) * self.temperature / self.steps, 0.2)


def train_with_everything(model, make, late, lose=lambda step, place: None, by_hand=False):
    """A second optimizer joins at step 3, `late` in its steps or early."""
    first, second = (make(each, torch.optim.SGD, lr=0.3, momentum=0.5) for each in model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(first, 0.7)
    step, rounds = 0, 0
    torch.manual_seed(0)
    while step < 7:
        try:
            lose(step, "before")
            model.zero_grad()
            (model(torch.randn(6, 4)) - 1).square().mean().backward()
            rounds += 1
            if step >= 3 and not late:
                second.step()
            first.param_groups[0]["momentum"] = 1 / (rounds + 1) if by_hand else 0.5
            first.step()
            lose(step, "between")
            if step >= 3 and late:
                second.step()
            scheduler.step()
            model[1].temperature *= 0.9
            step += 1
        except WorkerLostError as error:
            step = error.step


def losing(model, *when):
    pending = {when}

    def lose(*now):
        if now in pending:
            pending.clear()
            os.kill(hetero.workers(model)[0]["pid"], signal.SIGKILL)

    return lose


@pytest.mark.slow
@pytest.mark.parametrize(
    ("every", "late", "when"),
    [(1, True, (3, "between")), (4, True, (6, "before")), (2, False, (5, "before"))],
)
def test_a_scheduler_attributes_and_a_new_optimizer_go_back_too(ray_cluster, every, late, when):
    plain = nn.Sequential(nn.Linear(4, 4), Annealed())
    model = hetero.distribute(copy.deepcopy(plain), {"1": "cpu"}, snapshot_every=every)
    train_with_everything(plain, lambda e, kind, **args: kind(e.parameters(), **args), late)
    train_with_everything(model, hetero.Optimizer, late, losing(model, *when))
    assert_close(hetero.gather(model).state_dict(), plain.state_dict())


@pytest.mark.slow
def test_a_step_that_is_repeated_with_other_settings_is_refused(ray_cluster):
    model = nn.Sequential(nn.Linear(4, 4), Annealed())
    hetero.distribute(model, {"1": "cpu"}, snapshot_every=4)
    with pytest.raises(UnavailableError, match="repeated with other settings"):
        train_with_everything(model, hetero.Optimizer, True, losing(model, 2, "before"), True)
    hetero.close(model)
