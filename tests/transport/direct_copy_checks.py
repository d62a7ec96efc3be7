"""A real worker on the simulated GPU. test_direct_copies.py runs this file in its own process."""

import gc

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from hetero.errors import ResourceError, WireError
from hetero.pipeline.setup import PipelineSetup
from hetero.scheduler import schedule
from hetero.scheduler.plan import CALLER, Node, Resources
from hetero.spec import load_spec
from hetero.transport import buffers, direct_copies
from hetero.transport.direct_copies import DirectCopies
from hetero.transport.frames import LARGE
from hetero.transport.messages import Backward, Failure, Forward, Release, RunMeta
from hetero.transport.meter import Meter
from hetero.transport.transport import CALLER_ADDRESS, Transport
from hetero.transport.values import pack
from hetero.worker.context import WorkerContext
from hetero.worker.worker import Worker
from tests.adapters.stand_in import DEVICE
from tests.transport import simulated_cuda

SIZE = LARGE // 4
SPEC = load_spec(
    {
        "name": "square",
        "inputs": {"x": {"dtype": "float32"}},
        "modules": [{"name": "y", "type": "own:Square"}],
    }
)


class Rig:
    """A caller and a worker on one thread, so that the order of everything is known."""

    def __init__(self, card):
        class Square(nn.Module):
            def forward(self, x):
                card.log.append("forward")
                return (
                    x * x if isinstance(x, torch.Tensor) else [str(each.device) for each in x[:2]]
                )

        self.caller = Transport(CALLER_ADDRESS, b"secret", Meter())
        self.own = Transport("cpu", b"secret", Meter())
        self.caller.link("cpu", self.own.endpoint)
        self.own.link(CALLER_ADDRESS, self.caller.endpoint)
        self.copies = DirectCopies(DEVICE)
        self.worker = Worker(WorkerContext("cpu", 0, self.own, DEVICE, self.copies))
        plan = schedule(SPEC, Resources((Node("here", 1, 0, 1, 0),), "here"))
        PipelineSetup(SPEC, {"y": Square})(plan, self.worker)

    def send(self, run, x, **meta):
        self.caller.send("cpu", Forward(RunMeta(run, ("y",), **meta), CALLER, 0), pack([x]))

    def step(self):
        """One task, and its answer."""
        for _ in range(100):
            self.worker._receive(timeout=0)
        self.worker._run_a_stage()
        ((header, payload),) = [each for _ in range(3) for each in self.caller.receive(0)]
        if isinstance(header, Failure):
            raise header.error()
        return payload.unpack()[0]

    def squares_rightly(self, size=SIZE, run=0):
        x = torch.randn(size)
        self.send(run, x)
        return torch.equal(self.step(), x * x)


@pytest.fixture
def card(monkeypatch):
    return simulated_cuda.Card(monkeypatch)


@pytest.fixture
def rig(card):
    rig = Rig(card)
    yield rig
    rig.caller.close()
    rig.own.close()


def test_each_direction_is_one_copy_forward_and_backward(rig, card):
    x, upstream = torch.randn(3, SIZE), torch.randn(3, SIZE)
    rig.send(1, x.requires_grad_(), differentiable=True)
    assert torch.equal(rig.step(), x * x)
    rig.caller.send("cpu", Backward(1, 0, CALLER, 0, True), pack([upstream]))
    assert torch.equal(rig.step(), 2 * x * upstream)
    assert [each for each in card.log if "done" in each] == ["up done", "down done"] * 2


def test_the_next_uploads_are_under_way_during_a_batch_and_are_not_waited_for(rig, card):
    batches = [torch.randn(SIZE) for _ in range(5)]
    for run, x in enumerate(batches):
        rig.send(run, x)
    answers = [rig.step()]
    assert card.log == [*["up queued"] * 3, "forward", "up done", "down queued", "down done"]
    answers += [rig.step() for _ in batches[1:]]
    assert torch.equal(torch.stack(answers), torch.stack(batches) ** 2)


def test_a_slot_is_not_filled_again_while_the_gpu_reads_it(rig):
    batches = [torch.randn(SIZE) for _ in range(12)]
    rig.send(0, batches[0])
    rig.send(1, batches[1])
    for run, x in enumerate(batches):
        assert torch.equal(rig.step(), x * x)
        for later in batches[run + 2 : run + 3]:
            rig.send(run + 2, later)


def test_a_run_that_is_released_during_its_upload_harms_no_other(rig):
    x = torch.randn(SIZE)
    rig.send(1, x)
    rig.send(2, torch.randn(SIZE))
    assert torch.equal(rig.step(), x * x)
    rig.caller.send("cpu", Release(2))
    assert rig.squares_rightly(run=3) and not rig.copies._uploads


@pytest.mark.parametrize(
    ("owner", "wait"),
    [
        (simulated_cuda.Stream, "wait_event"),
        (simulated_cuda.Event, "synchronize"),
    ],
)
def test_without_one_of_the_waits_the_answer_is_wrong(rig, monkeypatch, owner, wait):
    assert rig.squares_rightly()
    if wait == "wait_event":  # `wait_stream` is built on it, and must go on working
        monkeypatch.setattr(rig.copies._compute(), wait, lambda event: None)
    else:
        monkeypatch.setattr(owner, wait, lambda event: None)
    assert not rig.squares_rightly(run=1)


@pytest.mark.parametrize("wait", ["wait_event", "wait_stream"])
def test_the_pattern_check_passes_and_finds_a_missing_wait(card, monkeypatch, wait):
    DirectCopies(DEVICE).check()
    assert not card.locked
    copies = DirectCopies(DEVICE)
    monkeypatch.setattr(
        card.compute if wait == "wait_event" else copies._down, wait, lambda _: None
    )
    with pytest.raises(WireError, match="test pattern changed"):
        copies.check()


def test_only_the_part_of_a_slot_that_frames_reach_is_locked(rig, card):
    assert rig.squares_rightly(4 * SIZE)
    assert list(card.locked.values()) == [5 * LARGE] * 2  # of slots of 8
    assert rig.squares_rightly(7 * SIZE, run=1)
    assert list(card.locked.values()) == [8 * LARGE] * 2


def test_the_slots_of_a_burst_are_unlocked_before_their_memory_goes_back(rig, card, monkeypatch):
    for module in (buffers, direct_copies):
        monkeypatch.setattr(module, "TRIM_EVERY", 8)
    for run in range(4):
        rig.send(run, torch.randn(SIZE))
    burst = [rig.step() for _ in range(4)]
    assert len(card.locked) == 8
    del burst
    assert all(rig.squares_rightly(run=run) for run in range(4, 40))
    assert len(card.locked) == 2


def test_locked_memory_is_bounded_and_stays_mapped_after_its_link_closes(rig, card, monkeypatch):
    monkeypatch.setattr(direct_copies, "MOST_LOCKED_BYTES", 3 * LARGE)
    for run in range(6):
        rig.send(run, torch.ones(SIZE))
    answers = [rig.step() for _ in range(6)]
    assert all(each.eq(1).all() for each in answers) and sum(card.locked.values()) <= 3 * LARGE
    del answers
    rig.own.close()
    gc.collect()
    assert all(map(simulated_cuda._place_of, card.locked))


def test_memory_that_cannot_be_locked_fails_that_run_alone(rig, card):
    card.can_lock = False
    with pytest.raises(ResourceError, match=r"cannot page-lock .* unset HETERO_DIRECT_COPIES"):
        rig.squares_rightly()
    card.can_lock = True
    assert rig.squares_rightly(run=1)


def test_a_packed_sequences_batch_sizes_stay_on_the_cpu(rig):
    rig.send(1, pack_sequence([torch.ones(3, 2), torch.ones(2, 2)]))
    assert rig.step() == [str(DEVICE), "cpu"]
