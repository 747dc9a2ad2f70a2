import asyncio
import contextlib
import time

import psutil
import pytest

from mstar.errors import RequestError
from tests.support.engines import chunks_of, engine_for
from tests.support.servers import is_gone, wait_for
from tests.toys.sleeper import LONG_SECONDS

MODEL = "tests.toys.sleeper:Sleeper"
IMPATIENT = {"heartbeat_timeout_s": LONG_SECONDS / 3}


@pytest.mark.slow
async def test_work_that_takes_long_raises_no_alarm():
    async with engine_for(MODEL, "tiny", **IMPATIENT) as engine:
        for act in ("compute", "compile"):
            assert await chunks_of(engine, act)
        # Nor does a pause of the whole machine.
        (worker := psutil.Process(engine.worker_pids[0])).suspend()
        await asyncio.sleep(0.2)
        time.sleep(LONG_SECONDS)  # noqa: ASYNC251
        worker.resume()
        assert await chunks_of(engine, "hum")
        assert engine.health() is None


@pytest.mark.parametrize(
    ("act", "limits", "reason"),
    [
        ("block", IMPATIENT, "worker 0 is frozen"),
        ("deadlock", IMPATIENT, "worker 0 is frozen"),
        ("compile for ever", IMPATIENT, "worker 0 is frozen"),
        ("spin", {"step_timeout_s": 0.5}, "worker 0 is stuck in a step of over 0.5 s"),
    ],
)
async def test_a_stuck_worker_fails_its_requests_and_is_killed(act, limits, reason):
    async with engine_for(MODEL, "tiny", timeout=30, **limits) as engine:
        worker = psutil.Process(engine.worker_pids[0])
        asking = asyncio.create_task(chunks_of(engine, act))
        await asyncio.sleep(0.3)
        family = [worker]
        with contextlib.suppress(psutil.NoSuchProcess):
            family += worker.children()
        with pytest.raises(RequestError, match=reason) as raised:
            await asking
        assert (raised.value.status, engine.health()) == (503, str(raised.value))
        wait_for(lambda: all(map(is_gone, family)), 5)


async def test_of_ranks_in_lockstep_the_stopped_one_is_named():
    groups = [{"node_names": ["LLM"], "ranks": [0, 1], "tp_size": 2}]
    layout = {"node_groups": groups, "rank_devices": {1: 0}, "dist_timeout_s": 120}
    async with engine_for(
        "llama", "tiny", timeout=30, processes=True, **layout, **IMPATIENT
    ) as engine:
        asking = asyncio.create_task(chunks_of(engine, raw=[1], ignore_eos=True))
        await asyncio.sleep(0.3)
        psutil.Process(engine.worker_pids[1]).suspend()
        with pytest.raises(RequestError, match="worker 1 is frozen"):
            await asking
