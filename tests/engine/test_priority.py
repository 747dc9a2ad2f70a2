import asyncio
import contextlib

import pytest

from mstar.errors import RequestError
from tests.support.checkpoints import greedy
from tests.support.engines import engine_for, reply_to, request_for, streaming, wait_until_idle

pytestmark = pytest.mark.slow

LONG = {"raw": [1, 2, 3], "ignore_eos": True, "max_output_tokens": 1000}
SHORT = {"raw": [4, 5, 6], "ignore_eos": True, "max_output_tokens": 4}


async def test_priority_under_a_full_queue(tiny_llama):
    limits = {"max_concurrent_requests": 2, "max_queued_requests": 2}
    async with engine_for("llama", tiny_llama[0], **limits) as engine:
        expected = await reply_to(engine, **LONG | {"max_output_tokens": 150})
        alone = await reply_to(engine, **SHORT)
        async with contextlib.AsyncExitStack() as stack:
            running = [await stack.enter_async_context(streaming(engine, **LONG)) for _ in range(2)]
            queued = [await engine.submit(request_for(**LONG)) for _ in range(2)]
            with pytest.raises(RequestError, match="the queue is full"):
                await reply_to(engine, **SHORT)
            urgent = await asyncio.gather(*(reply_to(engine, priority=-1, **SHORT) for _ in "ab"))
            assert [reply.token_ids for reply in urgent] == [alone.token_ids] * 2
            stats = await engine.stats()
            assert (stats.running, stats.waiting) == (2, 2)
            assert stats.workers[0].largest_batch == {"LLM": 2}
            # The pause has left the running replies as they would have been.
            tokens = []
            while len(tokens) < 150:
                tokens += (await anext(running[1])).token_ids
            assert str(expected.token_ids[100:])[1:-1] in str(tokens)
            for call in queued:
                call.abort()
        await wait_until_idle(engine)


async def test_the_queue_is_in_order_of_priority_and_starves_nobody(tiny_llama):
    async with engine_for("llama", tiny_llama[0], max_concurrent_requests=1) as engine:
        ended = []

        async def ask(priority):
            await reply_to(engine, priority=priority, **SHORT)
            ended.append(priority)

        async with streaming(engine, priority=-9, **LONG):
            asking = [asyncio.create_task(ask(priority)) for priority in (3, 1, 2, 0)]
            await asyncio.sleep(0.01)
        await asyncio.gather(*asking)
        assert ended == [0, 1, 2, 3]

        async def flood():
            while 100 not in ended:
                await ask(-100)

        ended.clear()
        async with asyncio.timeout(60):
            await asyncio.gather(*(flood() for _ in range(4)), ask(100))
        assert ended.index(100) >= 4


async def test_a_prompt_that_gave_way_halfway_gets_the_same_reply(tiny_llama):
    folder, reference = tiny_llama
    ids, pool = [n % 500 for n in range(600)], {"kv_cache": {"max_num_pages": 38}}
    async with engine_for("llama", folder, max_batch_tokens=4, resources=pool) as engine:
        long = asyncio.create_task(reply_to(engine, raw=ids, max_output_tokens=4))
        while (await engine.stats()).workers[0].steps < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        await reply_to(engine, priority=-1, **SHORT)
        assert not long.done()
        assert (await long).token_ids == greedy(reference, ids, 4)
        assert (await wait_until_idle(engine)).workers[0].counters["recomputes"] == 1
