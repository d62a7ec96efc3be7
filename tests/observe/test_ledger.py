import asyncio

from hetero.api.app import create_app
from hetero.api.observe.ledger import Target
from hetero.service.service import Service
from hetero.service.settings import Settings

NOTE = Target("GET", "/", "/", ""), b"id", 200, 0.0, 0.001, None


def test_many_notes_are_counted_in_a_lull_and_few_in_time():
    service = Service(Settings())
    state = create_app(service).state

    def counted_after_lull(notes):
        for _ in range(notes):
            state.ledger.note(NOTE)
        for chore in service.chores:
            chore()
        return sum(sum(each.counts) for each in state.traffic.latencies().values())

    async def scenario():
        assert counted_after_lull(32) == counted_after_lull(1) == 32
        await asyncio.sleep(0.1)
        assert counted_after_lull(1) == 33
        await asyncio.sleep(0.1)
        assert counted_after_lull(0) == 34

    asyncio.run(scenario())
