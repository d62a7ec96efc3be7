import asyncio

from hetero.api.app import create_app
from hetero.api.monitoring.recorder import RequestLabels
from hetero.service.service import Service
from hetero.service.settings import Settings

REQUEST = RequestLabels("GET", "/", "/", ""), b"id", 200, 0.0, 0.001, None


def test_requests_are_counted_in_time():
    state = create_app(Service(Settings())).state

    async def counted_after(requests):
        for _ in range(requests):
            state.recorder.record(REQUEST)
        await asyncio.sleep(0.1)
        return sum(sum(each.counts) for each in state.request_stats.latencies().values())

    async def scenario():
        assert [await counted_after(requests) for requests in (32, 1, 0)] == [32, 33, 33]

    asyncio.run(scenario())
