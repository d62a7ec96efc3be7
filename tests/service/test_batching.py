import asyncio
import time

import pytest
import torch

from hetero.service.batching import Batcher
from hetero.service.signatures import RequestSignature, common_rows


class Bench:
    """A batcher whose executions the test finishes by hand. A first request keeps it busy."""

    def __init__(self, max_rows=4, max_wait=60.0, deadline=60):
        self.batcher = Batcher(
            self.execute, print, max_rows, max_wait, max_bytes=100, deadline=deadline
        )
        self.batches, self.finishers, self.stopped, self.requests = [], [], [], []

    def execute(self, inputs, newest, on_end):
        self.batches.append(inputs["x"])
        self.finishers.append(on_end)
        return lambda: self.stopped.append(inputs["x"])

    def add(self, x, result_bytes=0):
        signature = RequestSignature(("y",), len(x), result_bytes, "texts")
        request = asyncio.create_task(self.batcher.run({"x": x}, signature, time.monotonic()))
        self.requests.append(request)
        return request

    async def send(self, *values, result_bytes=0):
        """Each in a turn of the loop of its own."""
        requests = []
        for x in values:
            requests.append(self.add(x, result_bytes))
            await asyncio.sleep(0.001)
        return requests


def test_requests_that_are_read_together_start_together_and_without_waiting():
    async def scenario():
        bench = Bench()
        bench.add(["a"]), bench.add(["b"])
        await asyncio.sleep(0.001)
        assert bench.batches == [["a", "b"]]

    asyncio.run(scenario())


def test_a_batch_takes_requests_for_as_long_as_each_turn_of_the_loop_brings_one():
    async def scenario():
        bench = Bench(max_rows=8)
        for text in "abc":
            bench.add([text])
            await asyncio.sleep(0)
        await asyncio.sleep(0.001)
        assert bench.batches == [list("abc")]

    asyncio.run(scenario())


@pytest.mark.parametrize(("waiting", "expected"), [("c", ["ca"]), ("cd", ["cd"])])
def test_only_a_smaller_batch_waits_for_those_that_are_being_answered(waiting, expected):
    async def scenario():
        bench = Bench()
        await bench.send(["a", "b"], list(waiting))
        bench.finishers[0]({}, None)
        await bench.send(["a"])
        assert list(map("".join, bench.batches[1:])) == expected

    asyncio.run(scenario())


def test_a_full_batch_starts_at_once_and_none_is_overfull():
    async def scenario():
        bench = Bench()
        await bench.send(["a"], ["b", "c"], ["d"], ["e", "f"], ["g", "h"], list("ijklm"), ["n"])
        assert bench.batches == [["a"], list("bcd"), list("efgh"), list("ijklm")]

    asyncio.run(scenario())


def test_a_batch_stays_within_the_limit_on_results():
    async def scenario():
        bench = Bench()
        await bench.send(["a"], ["b"], ["c"], ["d"], result_bytes=40)
        assert bench.batches == [["a"], ["b", "c"]]

    asyncio.run(scenario())


def test_a_request_waits_no_longer_than_max_wait():
    async def scenario():
        bench = Bench(max_wait=0.01)
        await bench.send(["a"])
        bench.add(["b"]), bench.add(["c"])
        await asyncio.sleep(0.05)
        assert bench.batches == [["a"], ["b", "c"]]

    asyncio.run(scenario())


@pytest.mark.parametrize("output", [torch.tensor(1.0), torch.ones(3), (torch.ones(4), 7), "text"])
def test_outputs_that_turn_out_to_have_no_rows_are_not_shared_out(output):
    async def scenario():
        bench = Bench()
        await bench.send(["a"], ["b", "c"], ["d", "e"])
        bench.finishers[1]({"y": output}, None)
        await asyncio.sleep(0)
        assert not any(request.done() for request in bench.requests)
        assert bench.batches[2:] == [["b", "c"], ["d", "e"]]

    asyncio.run(scenario())


def test_an_execution_is_cancelled_once_all_its_callers_have_left():
    async def scenario():
        bench = Bench()
        _, first, second = await bench.send(["a"], ["b", "c"], ["d", "e"])
        for request, stopped in [(first, []), (second, [list("bcde")])]:
            request.cancel()
            await asyncio.sleep(0)
            assert bench.stopped == stopped

    asyncio.run(scenario())


def test_inputs_that_disagree_on_rows_have_none_in_common():
    assert common_rows({"a": torch.ones(2, 3), "b": ["x", "y"]}) == 2
    assert common_rows({"a": torch.ones(2, 3), "b": torch.ones(3)}) is None
    assert common_rows({"a": torch.ones(2, 3), "b": torch.tensor(1.0)}) is None


def test_a_saturated_pipelines_requests_wait_here_for_better_companions():
    async def scenario():
        bench = Bench(max_wait=0)
        for text in "abcd":
            await bench.send([text])
            await asyncio.sleep(0.005)
        assert bench.batches == [["a"], ["b"]]
        bench.finishers[0]({}, None)
        assert bench.batches[2:] == [["c", "d"]]

    asyncio.run(scenario())


def test_a_request_that_waits_behind_others_still_meets_its_deadline():
    async def scenario():
        bench = Bench(max_wait=0, deadline=0.1)
        for text in "abc":
            await bench.send([text])
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.15)
        assert bench.batches[2:] == [["c"]]  # where the dispatcher fails it

    asyncio.run(scenario())


def test_a_request_whose_caller_has_left_is_dropped_from_its_queue():
    async def scenario():
        bench = Bench()
        _, gone, _ = await bench.send(["a"], ["b"], ["c"])
        gone.cancel()
        await asyncio.sleep(0)
        bench.finishers[0]({}, None)
        assert bench.batches[1:] == [["c"]]

    asyncio.run(scenario())
