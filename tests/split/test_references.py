"""Views, gradients and buffers that a program keeps while a split model goes on changing."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import hetero
from hetero.errors import InputError, SpecError
from hetero.split.calling.proxies import location_of

X = torch.linspace(-1, 2, 24).view(6, 4)


def backward(model):
    model(X).square().sum().backward()


def step(model):
    is_split = bool(hetero.workers(model))
    model.zero_grad()
    backward(model)
    if is_split:
        hetero.Optimizer(model, torch.optim.SGD, lr=0.01).step()
    else:
        torch.optim.SGD(model.parameters(), lr=0.01).step()


VIEWS = {
    "data": lambda weight: weight.data,
    "detach": lambda weight: weight.detach(),
    "a slice": lambda weight: weight.data[1:3],
    "a transposed view": lambda weight: weight.detach().t()[::2],
    "another type": lambda weight: weight.data.view(torch.int32),
}


@pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)
def test_a_kept_view_shows_each_step_and_undoes_none(split, plain, take):
    outcomes = []
    for model in (split.mlp, plain.mlp):
        view, seen = take(model[0].weight), []
        for _ in range(3):
            step(model)
            seen.append(view.view(torch.float32).clone())
            view[0].zero_()
        outcomes.append((seen, model.state_dict()))
    assert_close(*outcomes)


def two_views_in_one_operation(m):
    weight = m.mlp[0].weight
    torch._foreach_add_([weight.data[0], weight.data[1]], 1.0)
    weight.data[2], weight.data[3] = weight.data[3], weight.data[2]


def a_view_after_a_load(m):
    view = m.mlp[0].bias.data
    m.mlp[0].load_state_dict({"bias": torch.ones(8)}, strict=False)
    return view + 0


def weights_swapped_out_and_back(m):
    weight = m.mlp[0].weight
    row, backup = weight.data[0], weight.data
    weight.data = torch.ones(8, 4)
    swapped = m.mlp(X), backup.clone()
    weight.data = backup
    step(m.mlp)
    weight.data -= 0.5
    row.zero_()
    return swapped, backup + 0


def a_differentiable_view(m):
    row = m.mlp[0].weight[0]
    step(m.mlp)
    row.square().sum().backward()
    return m.mlp[0].weight.grad.clone()


def a_view_as_an_argument(m):
    view = m.mlp[0].weight.data
    step(m.mlp)
    return m.does(lambda self, each: self.linear(each.mul_(2)), view).detach()


def a_view_from_inference_mode(m):
    with torch.inference_mode():
        view = m.mlp[0].weight.data[1]
        view.add_(1)
    step(m.mlp)
    return view.clone()


def a_write_through_data_before_backward(m):
    loss = m.mlp(X).sum()
    m.mlp[2].weight.data.clamp_(-0.1, 0.1)
    loss.backward()
    return m.mlp[0].weight.grad.clone()


def a_gradient_that_accumulates(m):
    backward(m.mlp)
    gradient, row = m.mlp[0].weight.grad, m.mlp[0].weight.grad[1]
    m.mlp[0].weight.grad *= 3
    backward(m.mlp)
    m.mlp[0].weight.sum().backward()
    row.zero_()
    return gradient.clone(), m.mlp[0].weight.grad.clone()


def gradients_kept_past_zero_grad(m):
    backward(m.mlp)
    first = [each.grad for each in m.mlp.parameters()]
    m.mlp.zero_grad()
    m.mlp(-X).sum().backward()
    first[0].mul_(2)
    second = [each.grad.clone() for each in m.mlp.parameters()]
    for weight, gradient in zip(m.mlp.parameters(), first, strict=True):
        weight.grad = gradient
    backward(m.mlp)
    return second, [each.clone() for each in first]


def a_gradient_zeroed_in_place(m):
    backward(m.mlp)
    gradient = m.mlp[0].weight.grad.data
    m.mlp.zero_grad(set_to_none=False)
    return gradient + 0


def running_statistics(m):
    mean = m.noisy[1].running_mean[:2]
    for _ in range(2):
        m.noisy(X)
        mean[0] = 5
    functional.batch_norm(X, m.noisy[1].running_mean, m.noisy[1].running_var, training=True)
    return mean + 0, m.noisy.state_dict()


def a_buffer_that_a_forward_replaces(m):
    kept = []
    for scale in (1, 2, 3):
        m.does(lambda self, x: self.register_buffer("last", x + 1, persistent=False), X * scale)
        kept += [m.does.last, m.does.last[0]]
    kept[0].zero_()
    return [each + 0 for each in kept]


def writes_through_a_state_dict(m):
    m.mlp.state_dict()["0.weight"][1].zero_()
    m.mlp.state_dict()["2.bias"].data.fill_(0.5)
    seen, kept = [m.mlp[2].bias + 0], m.mlp.state_dict()
    for _ in range(3):
        for each in kept.values():
            each.mul_(0.9).add_(0.01)
        seen.append(m.mlp(X))
    return seen


def a_write_through_an_array(m):
    m.mlp[0].weight.data[2:].numpy()[0] = 7
    return m.mlp(X)


USES = [
    two_views_in_one_operation,
    a_view_after_a_load,
    weights_swapped_out_and_back,
    a_differentiable_view,
    a_view_as_an_argument,
    a_view_from_inference_mode,
    a_write_through_data_before_backward,
    a_gradient_that_accumulates,
    gradients_kept_past_zero_grad,
    a_gradient_zeroed_in_place,
    running_statistics,
    a_buffer_that_a_forward_replaces,
    writes_through_a_state_dict,
    a_write_through_an_array,
]


@pytest.mark.parametrize("use", USES)
def test_kept_tensors_behave_as_in_one_process(split, plain, use):
    assert_close(*[(use(model), model.mlp.state_dict()) for model in (split, plain)])


def test_a_graph_objects_to_a_weight_that_has_changed_since(split, plain):
    for model in (split.mlp, plain.mlp):
        view = model[0].weight.detach()
        loss = (torch.ones(8, 4, requires_grad=True) * view).sum()
        step(model)
        view.sum()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_write_to_an_outdated_state_dict_is_refused_and_undoes_nothing(split, plain):
    kept = split.mlp.state_dict()
    step(split.mlp), step(plain.mlp)
    kept["0.weight"][0].zero_()
    with pytest.raises(InputError, match=r"copy of 'mlp\.0\.weight'.*changed in place"):
        split.mlp(X)
    assert_close(split.mlp.state_dict(), plain.mlp.state_dict())


def test_a_weight_cannot_be_reshaped_in_place(split):
    with torch.no_grad(), pytest.raises(InputError, match="cannot change its shape"):
        split.mlp[0].weight.t_()


def test_the_worker_lets_go_of_what_the_caller_dropped(split):
    def count():
        gc.collect()
        split.mlp(X)
        return location_of(split.mlp[0]).caller.weights.call(count_held_tensors)

    before = count()
    backward(split.mlp)
    kept = split.mlp[0].weight.grad, split.mlp[0].state_dict(), split.mlp[0].bias.data.numpy()
    assert count() == before + 3
    del kept
    assert count() == before


class Transposes(nn.Linear):
    """Keeps a view of its weight, and learns a buffer."""

    def __init__(self):
        super().__init__(4, 4)
        self.transposed = self.weight.data.t()
        self.register_buffer("shift", torch.ones(4, requires_grad=True))

    def forward(self, x):
        return super().forward(x) @ self.transposed + self.shift


@pytest.mark.parametrize("end", [hetero.gather, hetero.close])
def test_views_last_from_before_the_split_to_after_its_end(ray_cluster, end):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Transposes())
    hetero.distribute(models[0], {"": "cpu"})
    outcomes = []
    for model in models:
        bias = model.bias.detach()
        step(model), step(model)
        gradient, of_buffer = model.bias.grad, model.shift.grad.clone()
        end(model)
        if end is hetero.gather:
            bias.add_(1)
            backward(model)
            outcomes.append((bias + 0, gradient + 0, of_buffer, copy.deepcopy(model)(X)))
        else:
            outcomes.append((bias + 0, model.transposed + 0, of_buffer))
    assert_close(*outcomes)


def test_a_weight_that_is_a_part_of_another_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    model[1].weight = nn.Parameter(model[0].weight.data[2:])
    with pytest.raises(SpecError, match=r"'1\.weight'.*shares memory with '0\.weight'"):
        hetero.distribute(model, {"": "cpu"})


def count_held_tensors(worker):
    return len(worker.context.held) - worker.count_runs()
