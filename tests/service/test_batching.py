import asyncio

import pytest
import torch

from hetero.service.batching import Batcher, common_rows


class Bench:
    """A batcher whose executions the test finishes by hand. A first request keeps it busy."""

    def __init__(self, max_rows=4, max_wait=60.0):
        self.batcher = Batcher(self.submit, max_rows, max_wait, max_bytes=100)
        self.executions = []

    def submit(self, inputs, outputs, rows):
        self.executions.append((inputs["x"], asyncio.get_running_loop().create_future()))
        return self.executions[-1][1]

    async def send(self, *values, result_bytes=0):
        tasks = [
            asyncio.create_task(self.batcher.infer({"x": x}, ("y",), len(x), result_bytes))
            for x in values
        ]
        await asyncio.sleep(0)
        return tasks

    @property
    def batches(self):
        return [inputs for inputs, _ in self.executions]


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
        await bench.send(["a"], ["b"], ["c"])
        await asyncio.sleep(0.05)
        assert bench.batches == [["a"], ["b", "c"]]

    asyncio.run(scenario())


@pytest.mark.parametrize("output", [torch.tensor(1.0), torch.ones(3), (torch.ones(4), 7), "text"])
def test_outputs_that_turn_out_to_have_no_rows_are_not_shared_out(output):
    async def scenario():
        bench = Bench()
        _, *merged = await bench.send(["a"], ["b", "c"], ["d", "e"])
        bench.executions[1][1].set_result({"y": output})
        assert await asyncio.gather(*merged) == [None, None]

    asyncio.run(scenario())


def test_an_execution_is_cancelled_once_all_its_callers_have_left():
    async def scenario():
        bench = Bench()
        _, first, second = await bench.send(["a"], ["b", "c"], ["d", "e"])
        for task, is_cancelled in [(first, False), (second, True)]:
            task.cancel()
            await asyncio.wait([task])
            assert bench.executions[1][1].cancelled() == is_cancelled

    asyncio.run(scenario())


def test_inputs_that_disagree_on_rows_have_none_in_common():
    assert common_rows({"a": torch.ones(2, 3), "b": ["x", "y"]}) == 2
    assert common_rows({"a": torch.ones(2, 3), "b": torch.ones(3)}) is None
    assert common_rows({"a": torch.ones(2, 3), "b": torch.tensor(1.0)}) is None
