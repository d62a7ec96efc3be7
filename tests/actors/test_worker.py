"""A worker is a plain class: here it runs on a thread, with no Ray."""

import threading

import pytest
import torch

from hetero.actors.exchange import CALLER_ADDRESS, Exchange
from hetero.actors.links.shared_memory import SharedMemoryLink
from hetero.actors.meter import Meter
from hetero.actors.pipeline_worker import Assignment
from hetero.actors.worker import Seat
from hetero.errors import ModuleError
from hetero.modules import resolve
from hetero.scheduler import schedule
from hetero.scheduler.plan import CALLER, Node, Resources
from hetero.spec import load_spec
from hetero.wire.messages import Backward, Call, Failure, Forward, Release, Reply, Ticket
from hetero.wire.values import pack
from tests.actors.test_links import SECRET, take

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
    caller, own = Exchange(CALLER_ADDRESS, SECRET, Meter()), Exchange("cpu", SECRET, Meter())
    caller.link("cpu", own.endpoint)
    own.link(CALLER_ADDRESS, caller.endpoint)
    assignment = Assignment(SPEC, plan, {"y": resolve(SPEC.modules[0])})
    worker = assignment.worker("cpu", Seat(own, torch.device("cpu")))
    thread = threading.Thread(target=worker.serve)
    thread.start()
    yield caller, worker
    worker.stop()
    thread.join()
    caller.close()
    own.close()


def forward(caller, run):
    header = Forward(Ticket(run, ("y",), differentiable=True), CALLER, 0)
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
    caller.send("cpu", Call(2, "count_runs"), pack(()))
    ((header, parcel),) = take(caller, 1)
    assert (header, parcel.unpack()) == (Reply(2), 0)


def test_a_spoilt_device_is_reported_with_the_failure(ends, monkeypatch):
    caller, worker = ends

    def assert_on_device():
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(worker, "is_on_gpu", True)
    monkeypatch.setattr(worker, "synchronize", assert_on_device)
    forward(caller, 1)
    ((failure, _),) = take(caller, 1)
    assert isinstance(failure, Failure) and failure.spoilt == "cpu"
    assert failure.message.startswith("'y' failed on the GPU")


def infer(caller, run, x, **meta):
    caller.send("cpu", Forward(Ticket(run, ("y",), **meta), CALLER, 0), pack([x]))
    ((header, parcel),) = take(caller, 1)
    if isinstance(header, Failure):
        raise header.error()
    return parcel.unpack()[0]


def test_training_and_faults_leave_nothing_behind_for_the_next_run(ends):
    (caller, worker), x = ends, torch.ones(2, requires_grad=True)
    assert infer(caller, 1, x, randomness=7, differentiable=True).requires_grad
    with pytest.raises(ModuleError, match=r"'y' \(Scale\) raised TypeError"):
        infer(caller, 2, None)
    again = infer(caller, 3, x.detach())
    assert again.tolist() == [3, 3] and not again.requires_grad
    assert not worker.weights.modules["y"].training


def test_a_worker_has_counted_an_inference_before_its_answer_leaves(ends, monkeypatch):
    (caller, worker), counts, send = ends, [], SharedMemoryLink.send

    def read_and_send(link, frame, size):
        if threading.current_thread() is not threading.main_thread():
            reading = worker.exchange.meter.read()
            calls = sum(stage.calls for stage in reading.stages.values())
            counts.append((calls, sum(each.messages for each in reading.links.values())))
        send(link, frame, size)

    monkeypatch.setattr(SharedMemoryLink, "send", read_and_send)
    for run in (1, 2):
        infer(caller, run, torch.ones(2))
    assert counts == [(1, 1), (2, 2)]
