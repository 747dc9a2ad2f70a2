"""Input preparation is fair: no job waits for costlier ones."""

import asyncio
import threading
import time

import pytest

from mstar.engine.inputs.processor import InputProcessor
from mstar.errors import RequestError
from mstar.fair_queue import charge
from mstar.media.allowance import spend


@pytest.fixture
def preparer(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    preparer = InputProcessor(60, lambda: None)
    yield preparer
    preparer.close()


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def assert_all_slots_return(preparer):
    async with asyncio.timeout(20):
        while preparer._queue.free != [4, 1, 1, 1]:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    assert not any(preparer._queue.waiting)


async def test_jobs_that_turn_out_costly_make_way_and_end_with_their_requests(preparer):
    def endless():
        while True:
            spend()

    costly = [asyncio.create_task(preparer.run(endless)) for _ in range(8)]
    await asyncio.sleep(0)
    async with asyncio.timeout(20):
        for number in range(5):
            assert await preparer.run(str, number) == str(number)
    await cancel(costly)
    await assert_all_slots_return(preparer)


@pytest.mark.parametrize("slow", [False, True])
async def test_costly_jobs_run_one_at_a_time_and_hold_up_no_cheaper_one(preparer, slow):
    go, working = threading.Event(), []

    def costly():
        spend(video_pixels=10**10)
        working.append(1)
        return go.wait(30)

    def middling():
        spend(12_000_000)
        return len(working)

    tasks = [asyncio.create_task(preparer.run(costly, slow=slow)) for _ in range(6)]
    async with asyncio.timeout(20):
        while len(preparer._queue.waiting[-1]) < 5 or not working:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        assert await preparer.run(middling, slow=slow) == 1
    go.set()
    assert await asyncio.gather(*tasks) == [True] * 6
    await assert_all_slots_return(preparer)


async def test_cheap_jobs_keep_their_order_but_a_newcomer_passes_a_burst_of_costly_ones(preparer):
    async def order_of(seconds):
        go, begun = threading.Event(), []

        def job(number):
            begun.append(number)
            go.wait(30)
            charge(seconds)

        tasks = [asyncio.create_task(preparer.run(job, n, slow=True)) for n in range(4)]
        await asyncio.sleep(0)
        go.set()
        await asyncio.gather(*tasks)
        return begun

    assert await order_of(0) == [0, 1, 2, 3]
    assert await order_of(1) == [0, 3, 2, 1]


async def test_the_timeout_ends_a_wait_at_any_level(preparer):
    def job():
        charge(1)
        time.sleep(0.5)

    preparer.timeout = 0.1
    runs = (preparer.run(job, slow=slow) for slow in [False, True] * 10)
    errors = await asyncio.gather(*runs, return_exceptions=True)
    assert {(type(error), error.status) for error in errors} == {(RequestError, 504)}
    await assert_all_slots_return(preparer)
