"""The batcher's choices, against modules whose cost is known, on a simulated clock."""

import random

import pytest

from hetero.data.padding import count_within, guess_lengths
from hetero.service.request_queue import Inference, RequestQueue
from hetero.service.signatures import RequestSignature

ONE_ROW = RequestSignature(("y",), 1, 0, "key")


def serve(cost, lengths, max_rows=16, clients=32, count=1500):
    """Each answered client sends again. Gives the later batches, and their requests a second."""
    generator, queue, now, batches = random.Random(0), RequestQueue(max_rows, 1, 1), 0.0, []
    for sent in range(count):
        queue.add(Inference(None, sent, {}, ONE_ROW, lengths(generator)))
        if queue.rows == clients:
            batch = queue.choose()
            assert batch[0] is queue.requests[0] and len(batch) <= max_rows
            queue.remove(batch)
            rows, length = len(batch), max(each.length for each in batch)
            started, now = now, now + cost(rows, length) * generator.uniform(0.9, 1.1)
            queue.record_run(rows * length, started, now)
            batches.append(([each.length for each in batch], now - started))
    later, seconds = zip(*batches[len(batches) // 4 :], strict=True)
    return later, sum(map(len, later)) / sum(seconds)


def varied(generator):
    return min(512, 4 + int(generator.lognormvariate(3.3, 1)))


def transformer(rows, length):
    return 0.02 + 0.0006 * rows * length


def test_padding_that_costs_is_avoided():
    batches, rate = serve(transformer, varied)
    padded = sum(len(each) * max(each) for each in batches) / sum(map(sum, batches))
    assert padded < 1.25
    assert rate > 1.2 * serve(transformer, varied, max_rows=1)[1]


@pytest.mark.parametrize(
    "cost", [lambda *_: 0.05, lambda rows, length: 1e-4 + 1e-8 * rows * length]
)
def test_padding_that_costs_nothing_does_not_stop_a_merge(cost):
    batches, _ = serve(cost, varied)
    assert sum(map(len, batches)) / len(batches) > 14


def test_equal_rows_merge_as_far_as_the_spec_allows():
    batches, _ = serve(transformer, lambda _: 100)
    assert {*map(len, batches)} == {16}


@pytest.mark.parametrize(
    "cost",
    [
        lambda rows, length: 0.001 * rows * length,
        lambda rows, length: 0.005 + 1e-5 * rows * length**2,
        lambda rows, length: 0.01 + 0.001 * rows * min(length, 32),
    ],
)
def test_batching_never_loses(cost):
    assert serve(cost, varied)[1] > 0.95 * serve(cost, varied, max_rows=1)[1]


def test_a_rows_length_is_about_its_tokens():
    assert guess_lengths({"x": object()}) == [] and guess_lengths({"text": [""]}) == [0]
    texts = {"text": ["a", "It was fine, mostly."], "pair": ["", "你好吗"]}
    assert guess_lengths(texts) == [1, 6 + 3]
    assert guess_lengths({"text": ["word " * 100_000]}) == [pytest.approx(100_000, rel=0.01)]


def test_a_batch_ends_before_its_padding_is_over_the_budget():
    groups = [(2, 10), (1, 12), (1, 9), (1, 500)]
    assert [count_within(budget, groups) for budget in (0, 4, 7, 2000)] == [1, 2, 3, 4]
