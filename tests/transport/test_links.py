"""One contract for both links, and what only the shared-memory link must do."""

import os
import resource
import socket
import subprocess
import sys
import time

import psutil
import pytest
import ray
import torch

from hetero.actors.ray_link import RayLink
from hetero.transport.buffers import SLOTS, TRIM_EVERY
from hetero.transport.frames import encode, read
from hetero.transport.messages import Reply
from hetero.transport.meter import Meter
from hetero.transport.transport import Transport
from hetero.transport.values import pack
from tests.server import ROOT

SECRET = b"s" * 32


@pytest.fixture
def ends():
    sender, receiver = Transport("a", SECRET, Meter()), Transport("b", SECRET, Meter())
    sender.link("b", receiver.endpoint)
    yield sender, receiver
    sender.close()
    receiver.close()


def take(receiver, count):
    messages, give_up = [], time.monotonic() + 60
    while len(messages) < count and time.monotonic() < give_up:
        messages += receiver.receive(0.1)
    return messages


@pytest.fixture(scope="module")
def sink(ray_cluster):
    @ray.remote(num_cpus=0)
    class Sink:
        frames = ()

        def deliver(self, frame):
            self.frames += (frame,)

        def drain(self):
            frames, self.frames = self.frames, ()
            return frames

    actor = Sink.remote()
    yield actor
    ray.kill(actor)


@pytest.fixture(params=["shared-memory", "ray"])
def link(request, ends):
    """A function that sends, and one that gives the next so many messages."""
    sender, receiver = ends

    def send(number, value):
        sender.send("b", Reply(number), pack(value))

    if request.param == "shared-memory":
        return send, lambda count: take(receiver, count)
    sink = request.getfixturevalue("sink")
    sender.link("b", RayLink(sink, sender.deliver))
    return send, lambda count: [read(frame) for frame in ray.get(sink.drain.remote())]


def test_frames_of_every_size_arrive_in_order_though_nobody_reads_meanwhile(link):
    send, receive = link
    sizes = [0, 1, 8000, 8200, 24_000, 25_000, 300_000, 5] * 25
    for number, size in enumerate(sizes):
        send(number, torch.full((size,), float(number)))
    messages = receive(len(sizes))
    assert [header.id for header, _ in messages] == list(range(len(sizes)))
    for (header, payload), size in zip(messages, sizes, strict=True):
        assert torch.equal(payload.unpack(), torch.full((size,), float(header.id)))


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_each_side_may_change_its_tensor_at_once(link, size):
    send, receive = link
    original = torch.ones(size)
    send(0, original)
    original.zero_()
    received = receive(1)[0][1].unpack()
    assert received.all()
    received += 1
    assert not original.any()


def mapped_buffers():
    with open("/proc/self/maps") as maps:
        return len({line.split()[4] for line in maps if "memfd:hetero" in line})


def shared_mib():
    """Both ends are in this process, so a page that both have touched counts twice."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssShmem")) / 1024


@pytest.fixture
def cross(ends):
    """Sends a MiB of one number, and gives the tensor that arrives."""
    sender, receiver = ends

    def cross(number):
        sender.send("b", Reply(0), pack(torch.full((1 << 18,), float(number))))
        return take(receiver, 1)[0][1].unpack()

    return cross


def test_a_slot_is_reused_only_when_its_tensors_are_gone(cross):
    before, descriptors = mapped_buffers(), psutil.Process().num_fds()
    assert len({cross(number).data_ptr() for number in range(10)}) == 1
    held = [cross(number)[:1] for number in range(3 * SLOTS)]
    assert torch.cat(held).tolist() == list(range(3 * SLOTS))
    assert psutil.Process().num_fds() - descriptors <= 2  # the socket's two ends
    held.clear()
    assert mapped_buffers() - before == 1


def test_a_burst_maps_nothing_new_and_its_memory_goes_back(cross):
    cross(0)
    buffers, memory = mapped_buffers(), shared_mib()
    burst = [cross(number) for number in range(40)]
    assert mapped_buffers() == buffers and shared_mib() > memory + 30
    kept = burst[20]
    burst.clear()
    for _ in range(2 * TRIM_EVERY):
        cross(0)
    assert shared_mib() < memory + 5 and kept.eq(20).all()


def test_a_tensor_that_outlives_its_link_holds_its_own_memory_alone(ends, cross):
    memory = shared_mib()
    kept, *others = [cross(number).add_(0) for number in range(1, 21)]
    del others[10:]
    for end in ends:
        end.close()
    others.clear()
    assert shared_mib() < memory + 3 and kept.eq(1).all()


def test_frames_cross_under_a_limit_on_the_size_of_files(cross):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, limits[1]))
    try:
        held = [cross(number)[:1] for number in range(5)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.cat(held).tolist() == list(range(5))


def test_a_process_without_the_secret_is_shut_out(ends):
    _, receiver = ends
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
        stranger.connect(receiver.endpoint.listener_name)
        stranger.send(os.urandom(32))
        frame = b"".join(encode(Reply(1), pack(None)))
        stranger.send(frame)
        assert [message for _ in range(4) for message in receiver.receive(0.05)] == []
        with pytest.raises(ConnectionError):
            stranger.send(frame)


def test_a_frame_for_a_dead_peer_is_dropped_without_a_leak():
    sender, receiver = Transport("a", SECRET, Meter()), Transport("b", SECRET, Meter())
    sender.link("b", receiver.endpoint)
    receiver.close()
    before = psutil.Process().num_fds()
    for size in (1, 1 << 20, 1 << 21):
        sender.send("b", Reply(0), pack(torch.ones(size)))
    assert psutil.Process().num_fds() <= before
    sender.close()


def test_a_program_may_end_while_it_holds_large_tensors():
    program = """
import torch
from tests.transport.test_links import Transport, Meter, Reply, pack, take
sender, receiver = Transport("a", b"s", Meter()), Transport("b", b"s", Meter())
sender.link("b", receiver.endpoint)
sender.send("b", Reply(0), pack(torch.ones(1 << 18)))
held = take(receiver, 1)
receiver.close()
"""
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_a_ray_call_that_fails_fails_its_run(ends, ray_cluster):
    @ray.remote(num_cpus=0)
    class Refusing:
        def deliver(self, frame):
            raise MemoryError("no room for it")

    sender, _ = ends
    actor = Refusing.remote()
    sender.link("b", RayLink(actor, sender.deliver))
    sender.send("b", Reply(7), pack(torch.ones(3)))
    ((failure, _),) = take(sender, 1)
    ray.kill(actor)
    assert failure.id == 7 and "MemoryError: no room for it" in failure.message


def test_a_frame_that_cannot_be_read_fails_its_own_run_alone(ends):
    sender, receiver = ends
    frame = encode(Reply(7), pack(torch.ones(3)))[:-1]
    sender._links["b"].send(frame, sum(map(len, frame)))
    sender.send("b", Reply(8))
    (failure, _), (reply, _) = take(receiver, 2)
    assert failure.id == 7 and "ends before its tensors do" in failure.message
    assert reply == Reply(8)
