"""The staging buffers, on a pretend stream whose copies finish as early or late as can be."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from hetero.adapters.staging import BUFFER_COUNT, Staging

BUFFER_BYTES = 64


class PretendStream:
    def __init__(self, is_late):
        self.is_late = is_late
        self.queue = deque()
        self.pinned_bytes = self.started = self.finished = 0

    def allocate_pinned(self, size):
        self.pinned_bytes += size
        return torch.zeros(size, dtype=torch.uint8)

    def allocate_like(self, tensor):
        return torch.zeros_like(tensor)

    def start_copy(self, target, source):
        self.queue.append((target, source))
        number = self.started = self.started + 1
        if not self.is_late:
            self.finish(number)
        return SimpleNamespace(synchronize=lambda: self.finish(number))

    def finish(self, number):
        while self.finished < number:
            target, source = self.queue.popleft()
            with torch.inference_mode():  # a real copy knows nothing of autograd
                target.copy_(source)
            self.finished += 1

    def wait_for_compute(self):
        self.finish(self.started)

    def hand_to_compute(self, tensor):
        pass


@pytest.fixture(params=["early", "late"])
def stream(request):
    return PretendStream(is_late=request.param == "late")


@pytest.mark.parametrize("size", [1, 15, 16, 17, 63, 64, 65, 1000])
def test_copies_are_right_and_stay_right_in_bounded_memory(stream, size):
    staging = Staging(stream, BUFFER_BYTES)
    originals = [torch.randn(size) for _ in range(6)]
    uploads = []
    for original in originals:
        source = original.clone()
        uploads.append(staging.upload(source))
        source.zero_()  # the caller may reuse its tensor at once
    downloads = [staging.download(upload) for upload in uploads]
    assert torch.equal(torch.stack(downloads), torch.stack(originals))
    assert stream.pinned_bytes == BUFFER_COUNT * BUFFER_BYTES


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex128])
def test_any_layout_keeps_its_values_and_its_memory_format(stream, dtype):
    staging = Staging(stream, BUFFER_BYTES)
    x = torch.randint(2, (3, 4, 5, 6)).to(dtype)
    channels_last = x.contiguous(memory_format=torch.channels_last)
    for view in (x[1:], x.mT, x[:, ::2], x[:1].expand(x.shape), channels_last, x.conj()):
        result = staging.download(staging.upload(view))
        assert torch.equal(result, view) and result.stride() == view.clone().stride()


def test_threads_take_turns(stream):
    staging = Staging(stream, BUFFER_BYTES)

    def round_trip(value):
        return staging.download(staging.upload(torch.full((500,), value))).unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(round_trip, range(20))) == [[value] for value in range(20)]


def test_buffers_made_in_inference_mode_serve_outside_it(stream):
    with torch.inference_mode():
        staging = Staging(stream, BUFFER_BYTES)
    assert staging.download(staging.upload(torch.ones(3))).tolist() == [1, 1, 1]
