"""The pinned staging buffers, with a real copy engine."""

import pytest
import torch

from hetero.adapters import adapt
from hetero.adapters.staging import BUFFER_BYTES, BUFFER_COUNT

pytestmark = pytest.mark.gpu

RING_LENGTH = BUFFER_COUNT * BUFFER_BYTES // 4


@pytest.mark.parametrize("size", [20_000, RING_LENGTH - 1, RING_LENGTH + 1, 3 * RING_LENGTH + 5])
def test_copies_keep_their_order_with_computation(size):
    originals = [torch.randn(size) for _ in range(3)]
    results = []
    for original in originals:
        source = original.clone()
        on_gpu = adapt(source, "cuda")
        source.zero_()
        torch.cuda._sleep(50_000_000)  # a download that did not wait would miss the next line
        results.append(adapt(on_gpu.neg_(), "cpu"))
    assert torch.equal(torch.stack(results), -torch.stack(originals))
    assert not any(result.is_pinned() for result in results)
