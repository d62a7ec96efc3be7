"""A worker is a plain class: here it runs on a thread, with no Ray."""

import threading
from unittest.mock import Mock

import pytest
import torch

from hetero.errors import ModuleError
from hetero.modules import resolve
from hetero.pipeline.setup import PipelineSetup
from hetero.scheduler import schedule
from hetero.scheduler.plan import CALLER, Node, Resources
from hetero.spec import load_spec
from hetero.transport.messages import Backward, Call, Failure, Forward, Release, Reply, RunMeta
from hetero.transport.meter import Meter
from hetero.transport.shared_memory import SharedMemoryLink
from hetero.transport.transport import CALLER_ADDRESS, Transport
from hetero.transport.values import pack
from hetero.worker.calls import name_of
from hetero.worker.context import WorkerContext
from hetero.worker.state.weights import Weights
from hetero.worker.training import step as training_step
from hetero.worker.worker import Worker
from tests.transport.test_links import SECRET, take

SPEC = load_spec(
    {
        "name": "triple",
        "inputs": {"x": {"dtype": "float32"}},
        "modules": [{"name": "y", "type": "Scale", "args": {"factor": 3}}],
    }
)


@pytest.fixture
def ends():
    plan = schedule(SPEC, Resources((Node("here", 1, 0, 1, 0),), "here"))
    caller, own = Transport(CALLER_ADDRESS, SECRET, Meter()), Transport("cpu", SECRET, Meter())
    caller.link("cpu", own.endpoint)
    own.link(CALLER_ADDRESS, caller.endpoint)
    worker = Worker(WorkerContext("cpu", 0, own, torch.device("cpu")))
    PipelineSetup(SPEC, {"y": resolve(SPEC.modules[0])})(plan, worker)
    thread = threading.Thread(target=worker.serve)
    thread.start()
    yield caller, worker
    worker.stop()
    thread.join()
    caller.close()
    own.close()


def forward(caller, run):
    header = Forward(RunMeta(run, ("y",), differentiable=True), CALLER, 0)
    caller.send("cpu", header, pack([torch.ones(2, requires_grad=True)]))


def test_forward_then_backward(ends):
    caller, worker = ends
    forward(caller, 1)
    assert take(caller, 1)[0][1].unpack()[0].tolist() == [3, 3]
    assert worker.count_runs() == 1
    caller.send("cpu", Backward(1, 0, CALLER, 0, True), pack([torch.tensor([1.0, 2.0])]))
    assert take(caller, 1)[0][1].unpack()[0].tolist() == [3, 6]


def test_what_arrives_after_its_release_is_dropped(ends):
    caller, _ = ends
    caller.send("cpu", Release(1))
    forward(caller, 1)
    caller.send("cpu", Call(2, name_of(Worker.count_runs)), pack(((), {})))
    ((header, payload),) = take(caller, 1)
    assert (header, payload.unpack()) == (Reply(2), 0)


def test_a_spoilt_device_is_reported_with_the_failure(ends, monkeypatch):
    caller, worker = ends

    def assert_on_device():
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(worker.context, "synchronize", assert_on_device)
    forward(caller, 1)
    ((failure, _),) = take(caller, 1)
    assert isinstance(failure, Failure) and failure.spoilt == "cpu"
    assert failure.message.startswith("'y' failed on the GPU")


def infer(caller, run, x, **meta):
    caller.send("cpu", Forward(RunMeta(run, ("y",), **meta), CALLER, 0), pack([x]))
    ((header, payload),) = take(caller, 1)
    if isinstance(header, Failure):
        raise header.error()
    return payload.unpack()[0]


def test_training_and_faults_leave_nothing_behind_for_the_next_run(ends):
    (caller, worker), x = ends, torch.ones(2, requires_grad=True)
    assert infer(caller, 1, x, randomness=7, differentiable=True).requires_grad
    with pytest.raises(ModuleError, match=r"'y' \(Scale\) raised TypeError"):
        infer(caller, 2, None)
    again = infer(caller, 3, x.detach())
    assert again.tolist() == [3, 3] and not again.requires_grad
    assert not worker.context.weights.modules["y"].training


def test_a_worker_has_counted_an_inference_before_its_answer_leaves(ends, monkeypatch):
    (caller, worker), counts, send = ends, [], SharedMemoryLink.send

    def read_and_send(link, frame, size):
        if threading.current_thread() is not threading.main_thread():
            reading = worker.context.transport.meter.read()
            calls = sum(stage.calls for stage in reading.stages.values())
            counts.append((calls, sum(each.messages for each in reading.links.values())))
        send(link, frame, size)

    monkeypatch.setattr(SharedMemoryLink, "send", read_and_send)
    for run in (1, 2):
        infer(caller, run, torch.ones(2))
    assert counts == [(1, 1), (2, 2)]


def test_a_gradient_is_measured_in_pieces_that_blas_can_count(monkeypatch):
    lengths, vdot, linear = [], torch.vdot, torch.nn.Linear(5, 2, bias=False)
    monkeypatch.setattr(training_step, "MOST_BLAS_ELEMENTS", 4)
    monkeypatch.setattr(torch, "vdot", lambda a, b: lengths.append(len(a)) or vdot(a, b))
    weights = Weights({"linear": linear})
    context = WorkerContext("cpu", 0, Mock(), torch.device("cpu"), weights=weights)
    step = training_step.TrainingStep(context, Mock(), False)
    step.begin(0, 0)
    linear.weight.grad = torch.full((2, 5), 3.0)
    assert step.measure(0, 0) == 90 and lengths == [4, 4, 2]
