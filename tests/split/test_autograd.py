"""Each part of autograd gives what it gives in one process, or is refused."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, graph
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import hetero
from hetero.errors import ModuleError
from tests.split.oracle import assert_alike, gradients


def hidden_and_result(self, x):
    hidden = self.linear(x)
    return hidden, hidden.tanh()


def hooks_on_arguments_and_results(m, x):
    argument = x * 2
    argument.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    _, result = m.does(hidden_and_result, argument)
    result.register_hook(lambda gradient: gradient * 3)
    result.retain_grad()
    result.sum().backward(retain_graph=True)
    return result * result.grad.clone()


def a_hook_on_an_unused_result(m, x):
    used, unused = m.does(lambda self, x: (self.linear(x), x.sin()), x)
    unused.register_hook(lambda gradient: gradient * 2)
    return used.relu_()


def hooks_inside_the_forward(m, x):
    def forward(self, x):
        x.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        hidden = self.linear(x)
        hidden.register_hook(lambda gradient: gradient * self.gain + torch.rand(4))
        hidden.register_hook(lambda gradient: setattr(self, "seen", gradient))
        return hidden.tanh()

    m.does.gain = 1
    result = m.does(forward, x * 2)
    m.does.gain = 3
    result.sum().backward()
    return m.does.seen * x


def retain_grad_inside_the_forward(m, x):
    def forward(self, x):
        self.hidden, self.noise = self.linear(x), torch.ones(4, requires_grad=True)
        self.hidden.retain_grad(), x.retain_grad()
        return self.hidden.tanh() * self.noise

    argument = x * 2
    m.does(forward, argument).sum().backward()
    result = m.does.hidden.grad * m.does.noise.grad * argument.grad * x
    del m.does.hidden, m.does.noise
    return result


def backward_for_some_inputs(m, x):
    m.does.linear(x).sum().backward(inputs=[x])
    result = m.does.linear(x.detach())
    result.square().sum().backward(inputs=[result])
    return m.does.linear(result.grad)


def a_derivative_inside_the_forward(m, x):
    def forward(self, positions):
        energy = self.linear(positions.requires_grad_()).tanh().sum()
        return torch.autograd.grad(energy, positions, create_graph=True)[0]

    positions = x.detach()
    m.does(forward, positions).square().sum().backward()
    return positions.grad * x


def saving_on_the_cpu(m, x):
    with graph.save_on_cpu():
        return m.mlp(x)


def a_jacobian(m, x):
    return m.mlp(x) @ torch.autograd.functional.jacobian(m.mlp, x[0])


RUNS = [
    hooks_on_arguments_and_results,
    a_hook_on_an_unused_result,
    hooks_inside_the_forward,
    retain_grad_inside_the_forward,
    backward_for_some_inputs,
    a_derivative_inside_the_forward,
    saving_on_the_cpu,
    a_jacobian,
]


@pytest.mark.parametrize("run", RUNS)
def test_what_crosses_is_as_in_one_process(split, plain, run):
    assert_alike(split, plain, run)


def forward_mode(m, x):
    with torch.no_grad(), forward_ad.dual_level():
        m.does.linear(forward_ad.make_dual(x, x))


def batched_gradients(m, x):
    torch.autograd.grad(m.does.linear(x), x, torch.eye(4), is_grads_batched=True)


def packed_activations(m, x):
    with graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        m.does.linear(x)


def watching_an_inner_result(watch):
    def run(m, x):
        hidden, result = m.does(hidden_and_result, x)
        watch(hidden, result)
        result.sum().backward()

    return run


def a_hook_on_a_dropped_inner_result(m, x):
    hidden, result = m.does(hidden_and_result, x)
    hidden.register_hook(print)
    del hidden
    result.sum().backward()


def a_hook_on_a_shared_argument(m, x):
    def forward(self, x):
        x.register_hook(torch.neg)
        return self.linear(x)

    argument = x * 2
    (m.does(forward, argument) + argument).sum().backward()


def a_hook_that_fills_an_argument(m, x):
    def forward(self, x, seen):
        hidden = self.linear(x)
        hidden.register_hook(seen.append)
        return hidden

    m.does(forward, x, []).sum().backward()


def remember(self, x):
    self.register_buffer("state", x * 2, persistent=False)


def a_graph_through_a_buffer(m, x):
    m.does(remember, x)
    m.does(lambda self: self.linear(self.state)).sum().backward()


def a_graph_out_of_a_buffer(m, x):
    m.does(remember, x)
    (m.does.state * x).sum().backward()


def a_graph_into_a_buffer(m, x):
    m.does(remember, x.detach())
    m.does.state.copy_(x)
    m.does(lambda self: self.linear(self.state)).sum().backward()


def an_anomaly(m, x):
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        m.does(lambda self, x: (self.linear(x.detach()) * 0).sqrt() * 0, x).sum().backward()


INNER = "computed one of its results from another"
REFUSALS = [
    (forward_mode, "forward-mode"),
    (lambda m, x: torch.func.jvp(m.does.linear, (x,), (x,)), r"torch\.func"),
    (lambda m, x: torch.func.grad(lambda x: m.does.linear(x).sum())(x), r"torch\.func"),
    (lambda m, x: torch.func.vmap(m.does.linear)(x[None]), r"torch\.func"),
    (lambda m, x: torch.func.functional_call(m.does.linear, {"bias": x}, x), "replaced"),
    (batched_gradients, "is_grads_batched"),
    (packed_activations, "saved_tensors_hooks"),
    (watching_an_inner_result(lambda hidden, _: hidden.retain_grad()), INNER),
    (watching_an_inner_result(lambda hidden, y: y.sum().backward(inputs=[hidden])), INNER),
    (watching_an_inner_result(lambda h, y: torch.autograd.grad((h + y).sum(), h)), INNER),
    (a_hook_on_a_dropped_inner_result, INNER),
    (a_hook_on_a_shared_argument, "also used outside"),
    (a_hook_that_fills_an_argument, "changed an argument during backward"),
    (a_graph_through_a_buffer, "in a buffer"),
    (a_graph_out_of_a_buffer, r"buffer 'does\.state' is part of a graph"),
    (a_graph_into_a_buffer, "in a buffer"),
    (lambda m, x: m.does(lambda _, x: x.sum().backward(), x), r"backward\(\) in its forward"),
    (an_anomaly, "returned nan values"),
]


@pytest.mark.parametrize(("run", "message"), REFUSALS)
def test_what_does_not_cross_is_refused(split, plain, run, message):
    with pytest.raises(ModuleError, match=message):
        run(split, torch.ones(4, requires_grad=True))
    assert_alike(split, plain, lambda model, x: model.does.linear(x))


@pytest.mark.parametrize("results", ["kept"], indirect=True)  # once, as it leaves state behind
def test_a_backward_that_failed_leaves_nothing_for_the_next(split, plain):
    def forward(self, x):
        def fail_once(_):
            if not vars(self).pop("has_failed", False):
                self.has_failed = True
                raise ValueError("once")

        bias = self.linear.bias * 1
        bias.register_hook(fail_once)
        return x * 2 + bias

    x = torch.ones(4, requires_grad=True)
    loss = split.does(forward, x).sum()
    with pytest.raises(ModuleError, match="once"):
        loss.backward(retain_graph=True)
    assert_close(torch.autograd.grad(loss, x)[0], torch.full((4,), 2.0))


def at_once(function, arguments):
    """Each call's result, or the error that it raised."""
    barrier = threading.Barrier(len(arguments))

    def run(argument):
        barrier.wait()
        return function(argument)

    with ThreadPoolExecutor(len(arguments)) as pool:
        futures = [pool.submit(run, each) for each in arguments]
        return [each.exception(60) or each.result() for each in futures]


@pytest.mark.parametrize("name", ["mlp", "reads"])
def test_threads_that_share_a_forward_get_their_own_gradients(split, plain, name):
    outcomes = []
    for model in (split[name], plain[name]):
        x = torch.ones(4, requires_grad=True)
        y = model(x).sum()

        def both(scale, x=x, y=y):
            (y * scale).backward(retain_graph=True)
            return torch.autograd.grad(y * scale, x, retain_graph=True)

        found = [at_once(both, [1.0, -2.0, 3.0, 0.5]) for _ in range(10)]
        outcomes.append((found, gradients(model)))
    assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def test_without_retain_graph_one_thread_gets_the_gradient_and_the_others_the_cause(split, plain):
    x, scales = torch.ones(4, requires_grad=True), [1.0, 2.0, 3.0]
    (expected,) = torch.autograd.grad(plain.does.linear(x).sum(), x)
    for _ in range(10):
        y = split.does.linear(x)
        found = at_once(lambda s, y=y: torch.autograd.grad(y, x, torch.full((4,), s))[0], scales)
        (winner,) = [place for place, each in enumerate(found) if torch.is_tensor(each)]
        assert_close(found.pop(winner), expected * scales[winner])
        assert all("retain_graph=True" in str(each) for each in found)


WRAPPERS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "old_weight_norm": nn.utils.weight_norm,
    "old_spectral_norm": nn.utils.spectral_norm,
    "pruned": lambda module, name: prune.l1_unstructured(module, name, 0.5),
}
RNNS = [f"{kind}_{wrapper}" for kind in ("LSTM", "GRU", "RNNCell") for wrapper in WRAPPERS]


def rnn(name):
    kind, _, wrapper = name.partition("_")
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        weight = "weight_hh" if kind == "RNNCell" else "weight_hh_l0"
        return WRAPPERS[wrapper](getattr(nn, kind)(4, 4), weight)


@pytest.fixture(scope="module")
def rnns(ray_cluster):
    model = hetero.distribute(nn.ModuleDict({name: rnn(name) for name in RNNS}), {"": "cpu"})
    yield model
    model.close()


def assert_trains_alike(split, plain):
    x, outcomes = torch.linspace(-1, 1, 20).view(5, 4), []
    optimizers = (
        hetero.Optimizer(split, torch.optim.SGD, lr=0.1),
        torch.optim.SGD(plain.parameters(), lr=0.1),
    )
    for model, optimizer in zip((split, plain), optimizers, strict=True):
        for _ in range(2):
            optimizer.zero_grad()
            model(x)[0].square().sum().backward()
            optimizer.step()
        with parametrize.cached():
            results = [model(x)[0] for _ in range(2)]
        outcomes.append((results, model(x)[0], model.state_dict()))
    assert_close(*outcomes)


@pytest.mark.parametrize("name", RNNS)
def test_an_rnn_with_a_computed_weight_trains_as_in_one_process(rnns, name):
    assert_trains_alike(rnns[name], rnn(name))


def test_remote_copies_rnns_with_computed_weights(ray_cluster):
    names = ["LSTM_weight_norm", "LSTM_old_weight_norm", "GRU_pruned", "GRU_old_spectral_norm"]
    plain = nn.ModuleDict({name: rnn(name) for name in names})
    remote = hetero.remote(plain, "cpu")
    for name in names:
        assert_trains_alike(remote[name], plain[name])
    remote.close()
