"""`hetero.Optimizer` beside the plain optimizer over the same model in one process."""

import copy
import warnings
from collections import OrderedDict, defaultdict

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import hetero
from hetero.errors import InputError, SpecError

X = torch.linspace(-1, 1, 24).view(6, 4)


def train(model, optimizer, steps=3, after_backward=lambda: None, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        model(X).square().sum().backward()
        after_backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def assert_same_training(model, optimizer, plain, plain_optimizer):
    assert_close(list(model.state_dict().values()), list(plain.state_dict().values()))
    saved, expected = optimizer.state_dict(), plain_optimizer.state_dict()
    assert saved["param_groups"] == expected["param_groups"]
    assert_close(saved["state"], expected["state"])


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, optim.Adagrad, optim.NAdam])
def test_weights_and_state_equal_the_plain_optimizers(split, plain, kind):
    optimizer = hetero.Optimizer(split.mlp, kind, lr=0.01)
    expected = kind(plain.mlp.parameters(), lr=0.01)
    with warnings.catch_warnings(action="error"):
        train(split.mlp, optimizer)
        train(plain.mlp, expected)
    assert isinstance(optimizer, optim.Optimizer)
    assert_same_training(split.mlp, optimizer, plain.mlp, expected)


def test_groups_and_a_scheduler_drive_the_remote_settings(split, plain):
    optimizers = []
    for model, make in (
        (split.mlp, lambda groups: hetero.Optimizer(groups, optim.AdamW)),
        (plain.mlp, optim.AdamW),
    ):
        weights = [layer.weight for layer in model[::2]]
        optimizer = make([{"params": weights, "weight_decay": 0.5}])
        train(model, optimizer, steps=1)
        optimizer.add_param_group({"params": [layer.bias for layer in model[::2]]})
        model.zero_grad()
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=6)
        train(model, optimizer, steps=5, scheduler=scheduler)
        optimizers.append(optimizer)
    assert_same_training(split.mlp, optimizers[0], plain.mlp, optimizers[1])


def test_it_goes_on_from_a_plain_optimizers_state_dict(split, plain):
    expected = optim.Adam(plain.mlp.parameters(), lr=0.05)
    train(plain.mlp, expected)
    optimizer = hetero.Optimizer(split.mlp, optim.Adam, lr=9.0)
    optimizer.load_state_dict(copy.deepcopy(expected.state_dict()))
    split.mlp.load_state_dict(plain.mlp.state_dict())
    train(split.mlp, optimizer)
    train(plain.mlp, expected)
    assert_same_training(split.mlp, optimizer, plain.mlp, expected)


def test_the_state_of_another_model_is_refused(split, plain):
    optimizer = hetero.Optimizer(split.mlp, optim.Adam)
    with pytest.raises(InputError, match=r"groups of \[2\] weights, but this one has \[6\]"):
        optimizer.load_state_dict(optim.Adam(plain.does.parameters()).state_dict())
    other = nn.Sequential(*[nn.Linear(4, 4) for _ in range(3)])
    others = optim.Adam(other.parameters())
    train(other, others)
    with pytest.raises(InputError, match=r"'exp_avg' of weight 0 has shape \[4, 4\]"):
        optimizer.load_state_dict(others.state_dict())
    assert optimizer.state_dict()["state"] == {}


@pytest.mark.parametrize("order", [2, 1, "inf"])
def test_clipping_takes_the_norm_over_local_and_remote_weights(split, plain, order):
    optimizer = hetero.Optimizer(split.mlp, optim.SGD, lr=0.1)
    expected = optim.SGD(plain.mlp.parameters(), lr=0.1)
    norms, expected_norms = [], []
    train(split.mlp, optimizer, 3, lambda: norms.append(optimizer.clip_grad_norm_(0.2, order)))
    train(
        plain.mlp,
        expected,
        3,
        lambda: expected_norms.append(nn.utils.clip_grad_norm_(plain.mlp.parameters(), 0.2, order)),
    )
    assert min(norms) > 0.2
    assert_close(norms, expected_norms)
    assert_same_training(split.mlp, optimizer, plain.mlp, expected)


@pytest.mark.parametrize("name", ["tied", "half_tied", "sparse"])
def test_tied_and_sparse_weights_train_under_a_gradient_scaler(split, plain, name):
    optimizers = (
        hetero.Optimizer(split[name], optim.SGD, lr=0.1),
        optim.SGD(plain[name].parameters(), lr=0.1),
    )
    for model, optimizer in zip((split[name], plain[name]), optimizers, strict=True):
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(model(torch.tensor([1, 5, 1])).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_close(split[name].state_dict(), plain[name].state_dict())


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_plain_optimizer_draws_one_warning_and_still_trains(split, plain, options):
    with pytest.warns(UserWarning, match=r"'mlp\.0\.weight'.*use hetero\.Optimizer") as caught:
        train(split.mlp, optim.Adam(split.mlp.parameters(), **options))
    train(plain.mlp, optim.Adam(plain.mlp.parameters(), **options))
    assert len(caught) == 1
    assert_close(split.mlp.state_dict(), plain.mlp.state_dict())


@pytest.mark.parametrize("clears", [True, False])
def test_a_reset_of_the_state_reaches_the_workers(split, plain, clears):
    ours = hetero.Optimizer(split.mlp, optim.SGD, lr=0.1, momentum=0.9)
    theirs = optim.SGD(plain.mlp.parameters(), lr=0.1, momentum=0.9)
    for model, optimizer in ((split.mlp, ours), (plain.mlp, theirs)):
        train(model, optimizer)
        if clears:
            optimizer.state.clear()
        else:
            optimizer.state = defaultdict(dict)
        train(model, optimizer)
    assert_close(split.mlp.state_dict(), plain.mlp.state_dict())


def test_an_edit_of_a_groups_weights_is_refused(split):
    optimizer = hetero.Optimizer(split.mlp, optim.SGD, lr=0.1)
    optimizer.param_groups[0]["params"].pop()
    with pytest.raises(SpecError, match="add_param_group"):
        optimizer.step()


@pytest.mark.slow
def test_training_the_original_of_a_remote_copy_draws_no_warning(ray_cluster, recwarn):
    original = nn.Linear(2, 2)
    copy = hetero.remote(original, "cpu")
    original(torch.ones(2)).sum().backward()
    optim.SGD(original.parameters(), lr=0.1).step()
    assert not [each for each in recwarn if "hetero.Optimizer" in str(each.message)]
    original.zero_grad()
    copy(torch.ones(2)).sum().backward()
    with pytest.warns(UserWarning, match="holds the original"):
        optim.SGD(original.parameters(), lr=0.1).step()
    copy.close()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (optim.LBFGS, {}, "LBFGS needs a closure"),
        ("Adam", {}, "'Adam' is not an optimizer class"),
        (optim.SGD, {"lr": -1}, "SGD rejects these options.*learning rate"),
    ],
)
def test_a_wrong_optimizer_is_refused(kind, options, message):
    with pytest.raises(SpecError, match=message):
        hetero.Optimizer(nn.Linear(1, 1), kind, **options)


class Around(nn.Module):
    def __init__(self, before, middle, after):
        super().__init__()
        self.before, self.middle, self.after = before, middle, after

    def forward(self, x):
        return self.after(sum(map(self.through_middle, self.before(x).chunk(3))))

    def through_middle(self, x):
        result = self.middle(x)
        return result["last"] if isinstance(result, dict) else result


@pytest.fixture(scope="module")
def pipeline(ray_cluster):
    square = {"type": "Linear", "args": {"in_features": 4, "out_features": 4}}
    spec = {
        "name": "loose",
        "fallback": "cpu",
        "inputs": {"x": {"dtype": "float32"}},
        "modules": [
            {"name": "first", "device": "cuda", **square},
            {"name": "second", "device": "cpu", **square},
            {"name": "last", "device": "cuda", **square},
        ],
        "workers": {"cpu": {"replicas": 2}},
    }
    with hetero.Pipeline(spec) as pipeline:
        yield pipeline


def plain_copy(pipeline):
    model = nn.Sequential(
        OrderedDict((name, nn.Linear(4, 4)) for name in ("first", "second", "last"))
    )
    model.load_state_dict(pipeline.state_dict())
    return model


def test_it_trains_a_pipeline_alone(pipeline):
    plain = plain_copy(pipeline)
    optimizer = hetero.Optimizer(pipeline, optim.SGD, lr=0.01, momentum=0.9)
    expected = optim.SGD(plain.parameters(), lr=0.01, momentum=0.9)
    train(lambda x: pipeline(x)["last"], optimizer)
    train(plain, expected)
    assert_same_training(pipeline, optimizer, plain, expected)


def test_it_trains_a_pipeline_between_local_and_remote_modules(pipeline, split, plain):
    model = Around(split.does.linear, pipeline, split.mlp)
    whole = Around(plain.does.linear, plain_copy(pipeline), plain.mlp)
    optimizer = hetero.Optimizer(model, optim.Adam, lr=0.01)
    expected = optim.Adam(whole.parameters(), lr=0.01)
    for _ in range(2):
        train(model, optimizer, 2, lambda o=optimizer: o.clip_grad_norm_(0.1))
        train(whole, expected, 2, lambda: nn.utils.clip_grad_norm_(whole.parameters(), 0.1))
        saved, optimizer = optimizer.state_dict(), hetero.Optimizer(model, optim.Adam)
        optimizer.load_state_dict(saved)
    assert_same_training(model, optimizer, whole, expected)
