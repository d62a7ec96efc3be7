import asyncio

from hetero.api.app import create_app
from hetero.api.monitoring.recorder import Target
from hetero.service.service import Service
from hetero.service.settings import Settings

NOTE = Target("GET", "/", "/", ""), b"id", 200, 0.0, 0.001, None


def test_notes_are_counted_in_time():
    state = create_app(Service(Settings())).state

    async def counted_after(notes):
        for _ in range(notes):
            state.recorder.note(NOTE)
        await asyncio.sleep(0.1)
        return sum(sum(each.counts) for each in state.request_stats.latencies().values())

    async def scenario():
        assert [await counted_after(notes) for notes in (32, 1, 0)] == [32, 33, 33]

    asyncio.run(scenario())
