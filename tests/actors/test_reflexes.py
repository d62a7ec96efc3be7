"""A repeated inference skips the general path, and nobody can tell from its answers."""

import itertools
import threading
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from hetero.actors.exchange import CALLER_ADDRESS, Exchange
from hetero.actors.links.shared_memory import SharedMemoryLink
from hetero.actors.meter import Meter
from hetero.actors.pipeline_worker import Assignment
from hetero.actors.stage import Stage
from hetero.actors.worker import Seat
from hetero.modules import resolve
from hetero.scheduler import schedule
from hetero.scheduler.plan import CALLER, Node, Resources
from hetero.spec import load_spec
from hetero.wire.messages import Call, Failure, Forward, Release, Reply, Ticket
from hetero.wire.values import Block, pack
from tests.actors.test_links import SECRET, take


def linear(width_in, width_out, **more):
    return {"type": "Linear", "args": {"in_features": width_in, "out_features": width_out, **more}}


RELU, TANH = {"type": "ReLU"}, {"type": "Tanh"}
MLP = [linear(4, 8), RELU, linear(8, 8), linear(8, 3)]


class Rig:
    """One worker on a thread, with a chain of modules. It counts the general path's forwards."""

    def __init__(self, stack, layers, dtype):
        modules = [{"name": f"m{number}", **layer} for number, layer in enumerate(layers)]
        spec = load_spec({"name": "chain", "inputs": {"x": {"dtype": dtype}}, "modules": modules})
        plan = schedule(spec, Resources((Node("here", 1, 0, 1, 0),), "here"))
        self.caller, own = (Exchange(name, SECRET, Meter()) for name in (CALLER_ADDRESS, "cpu"))
        self.caller.link("cpu", own.endpoint)
        own.link(CALLER_ADDRESS, self.caller.endpoint)
        factories = {module.name: resolve(module) for module in spec.modules}
        self.worker = Assignment(spec, plan, factories).worker(
            "cpu", Seat(own, torch.device("cpu"))
        )
        self.wanted, self.ids, self.forwards = tuple(spec.outputs), itertools.count(2**40), 0
        thread = threading.Thread(target=self.worker.serve)
        thread.start()
        for ending in (own.close, self.caller.close, thread.join, self.worker.stop):
            stack.callback(ending)

    def send(self, x, run, **ticket):
        self.caller.send("cpu", Forward(Ticket(run, self.wanted, **ticket), CALLER, 0), pack([x]))

    def infer(self, x, **ticket):
        self.send(x, run := next(self.ids), **ticket)
        ((header, parcel),) = take(self.caller, 1)
        if isinstance(header, Failure):
            raise header.error()
        assert header.ticket.run == run
        return parcel.unpack()[0]

    def call(self, method, *arguments):
        self.caller.send("cpu", Call(0, method), pack(arguments))
        assert take(self.caller, 1)[0][0] == Reply(0)

    @torch.no_grad()
    def oracle(self, x):
        return nn.Sequential(*self.worker.weights.modules.values())(x.clone())


@pytest.fixture
def rig_of(monkeypatch):
    monkeypatch.setattr("hetero.actors.pipeline_worker.BACKLOG_SECONDS", 60)
    general = Stage.forward

    def start(layers, dtype="float32"):
        rig = Rig(stack, layers, dtype)

        def counted(*arguments):
            rig.forwards += 1
            return general(*arguments)

        monkeypatch.setattr(Stage, "forward", counted)
        return rig

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (MLP, (5, 4)),
        (MLP, (2, 3, 4)),
        ([RELU, *MLP, TANH], (1, 4)),
        ([linear(4, 8, bias=False), RELU, linear(8, 3)], (5, 4)),
        ([linear(4, 300), RELU, linear(300, 300), linear(300, 1)], (54, 4)),
        ([linear(4, 20_000), RELU, linear(20_000, 3)], (2, 4)),
        ([linear(4, 6), {"type": "Permute", "args": {"dims": [1, 0]}}], (5, 4)),
        ([{"type": "Identity"}], (5, 4)),
        ([{"type": "L1Cost"}], (5, 4)),
    ],
)
def test_a_reflex_gives_the_very_bits_of_the_modules(rig_of, layers, shape):
    rig = rig_of(layers)
    for x in torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)):
        assert torch.equal(rig.infer(x), rig.oracle(x))
    assert rig.forwards == 1
    rig.call("count_runs")
    assert rig.worker.exchange.meter.read().stages[0].calls == 3


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "ReLU", "args": {"inplace": True}},
        {"type": "Tanh", "dtype": "float64"},
        {"type": "tests.engine.modules:DoubleInPlace"},
    ],
)
def test_a_module_that_needs_care_keeps_to_the_general_path(rig_of, layer):
    rig = rig_of([layer])
    assert torch.equal(rig.infer(torch.ones(2)), rig.infer(torch.ones(2))) and rig.forwards == 2


def test_each_shape_has_its_own(rig_of):
    rig = rig_of(MLP)
    for rows in [1, 2, 3, 1, 3, 2]:
        x = torch.randn(rows, 4)
        assert torch.equal(rig.infer(x), rig.oracle(x))
    assert rig.forwards == 3


def test_a_merged_batch_follows_new_weights(rig_of):
    rig, x = rig_of(MLP), torch.randn(8, 4)
    for _ in range(2):
        for _ in range(2):
            torch.testing.assert_close(rig.infer(x, is_merged=True), rig.oracle(x))
        rig.call("apply", lambda worker: worker.weights.modules["m0"].weight.mul_(2).shape[0])
        rig.call("apply", lambda worker: worker.weights.modules["m3"].bias.add_(1).shape[0])
    assert rig.forwards == 2


def test_training_in_between_leaves_no_mode_behind(rig_of):
    rig, x = rig_of([linear(4, 64), {"type": "Dropout"}]), torch.randn(3, 4)
    first = rig.infer(x)
    assert not torch.equal(rig.infer(x, randomness=7, differentiable=True), first)
    for again in (rig.infer(x), rig.infer(x)):
        assert torch.equal(again, first) and not again.requires_grad


def test_a_fault_is_named_and_the_next_request_works(rig_of):
    rig = rig_of(
        [{"type": "Embedding", "args": {"num_embeddings": 3, "embedding_dim": 2}}], "int64"
    )
    first = rig.infer(torch.tensor([2]))
    with pytest.raises(Exception, match=r"'m0' \(Embedding\) raised IndexError"):
        rig.infer(torch.tensor([3]))
    assert torch.equal(rig.infer(torch.tensor([2])), first) and rig.forwards == 2


def test_a_released_run_is_not_answered(rig_of):
    rig = rig_of(MLP)
    rig.infer(torch.ones(1, 4))
    rig.caller.send("cpu", Release(5))
    rig.send(torch.ones(1, 4), run=5)
    rig.call("count_runs")


def test_a_caller_may_send_and_take_blocks(rig_of):
    rig, x = rig_of(MLP), torch.randn(2, 4)
    for _ in range(2):
        answer = rig.infer(Block("float32", (2, 4), x.numpy().tobytes()), takes_blocks=True)
        assert torch.equal(answer.as_tensor(), rig.oracle(x))
    assert rig.forwards == 1


def test_a_worker_has_counted_an_inference_before_its_answer_leaves(rig_of, monkeypatch):
    rig, counts, send = rig_of(MLP), [], SharedMemoryLink.send

    def read_and_send(link, frame, size):
        if threading.current_thread() is not threading.main_thread():
            reading = rig.worker.exchange.meter.read()
            calls = sum(stage.calls for stage in reading.stages.values())
            counts.append((calls, sum(each.messages for each in reading.links.values())))
        send(link, frame, size)

    monkeypatch.setattr(SharedMemoryLink, "send", read_and_send)
    for x in torch.ones(2, 5, 4):
        rig.infer(x)
    assert counts == [(1, 1), (2, 2)]
    assert rig.forwards == 1
