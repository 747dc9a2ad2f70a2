import asyncio
import os
import shutil
import signal

import pytest

from mstar.engine import PagesRemoved, PagesStored, Telemetry
from mstar.engine.workers import pool
from mstar.errors import RequestError
from mstar.transport import messages as wire
from tests.support.engines import chunks_of, engine_for, wait_until_idle
from tests.support.fine_tunes import adapter_for_tiny
from tests.support.metrics import Scrape, reported

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pool, "BACKOFF_SECONDS", (0.2, 0.4))


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def restarted(engine, times):
    def is_back():
        assert engine.health() is None
        scrape = Scrape.of(engine)
        return (scrape("replica_restarts_total"), scrape("workers_down")) == (times, 0)

    await until(is_back)


async def tokens_of(engine, first=1, count=8, **rest):
    options = {"temperature": 0, "ignore_eos": True, "max_output_tokens": count}
    chunks = await chunks_of(engine, raw=[first, *range(1, 40)], **options, **rest)
    return [token for chunk in chunks for token in chunk.token_ids]


def llama_on(*groups, **config):
    groups = [{"node_names": ["LLM"], **group} for group in groups]
    telemetry = Telemetry(metrics=True)
    return engine_for(
        "llama", "tiny", processes=True, node_groups=groups, telemetry=telemetry, **config
    )


async def test_a_killed_group_costs_only_its_requests_and_returns_as_it_was(tmp_path):
    from transformers import AutoModelForCausalLM

    adapter = adapter_for_tiny("llama", AutoModelForCausalLM, tmp_path / "adapter")
    config = {"max_concurrent_requests": 4, "allow_runtime_lora": True}
    config["resources"] = {"kv_cache": {"prefix_cache_tp": True, "page_size": 16}}
    async with llama_on({"ranks": [0, 1, 2, 3], "tp_size": 2}, **config) as engine:
        cached = set()

        def note(event):
            if isinstance(event, PagesStored):
                cached.update(event.hashes)
            elif isinstance(event, PagesRemoved):
                cached.difference_update(event.hashes)

        engine.subscribe(note)
        await engine.load_adapter("tuned", str(adapter))
        shutil.rmtree(adapter)
        tuned = await tokens_of(engine, adapter="tuned")
        await wait_until_idle(engine)
        assert tuned != await tokens_of(engine)
        await wait_until_idle(engine)
        before, pids = set(cached), engine.worker_pids

        # With the group stopped, its two requests are sure to be open at the kill.
        os.kill(pids[1], signal.SIGSTOP)
        asked = [asyncio.create_task(tokens_of(engine, 50 + n, 24)) for n in range(10)]
        await until(lambda: len(engine._conductor.waiting))
        own = sum(0 in run.ranks for run in engine._conductor.admitted.values())
        os.kill(pids[1], signal.SIGKILL)
        results = await asyncio.gather(*asked, return_exceptions=True)
        errors = [result for result in results if isinstance(result, RequestError)]
        assert [error.status for error in errors] == [503] * own
        assert own == 2
        assert [len(result) for result in results if result not in errors] == [24] * 8
        assert before - cached

        await restarted(engine, 1)
        assert [engine.worker_pids[rank] == pids[rank] for rank in pids] == [0, 0, 1, 1]
        await wait_until_idle(engine)
        # Now only the restarted group can answer.
        os.kill(pids[2], signal.SIGKILL)
        await until(lambda: Scrape.of(engine)("workers_down") == 2)
        kept, counted = set(cached), Scrape.of(engine)("batch_size_count")
        assert await tokens_of(engine, adapter="tuned") == tuned
        await until(lambda: cached - kept and Scrape.of(engine)("batch_size_count") > counted)

        await restarted(engine, 2)
        for rank in (0, 2):
            os.kill(engine.worker_pids[rank], signal.SIGKILL)
        assert "was killed by signal 9" in await engine.wait_for_failure()


async def test_a_frozen_replica_leaks_nothing_on_its_peer_and_is_given_up_in_the_end():
    prefill = {"ranks": [0], "graph_walks": ["prefill"]}
    decode = {"ranks": [1, 2], "graph_walks": ["decode"]}
    async with llama_on(prefill, decode, heartbeat_timeout_s=2) as engine:

        def both():
            options = {"max_output_tokens": 4, "ignore_eos": True}
            asked = (chunks_of(engine, raw=[token] * 1500, **options) for token in (1, 2))
            return asyncio.gather(*asked, return_exceptions=True)

        async def arena_bytes():
            # The frozen worker would not answer `engine.stats`.
            answer = asyncio.get_running_loop().create_future()
            engine._conductor._stats_waiters[0].append(answer)
            engine._conductor._post(0, wire.GetStats())
            return (await answer).arena_bytes

        os.kill(engine.worker_pids[1], signal.SIGSTOP)
        asked, held = both(), 0
        while not asked.done():
            held = await arena_bytes() or held
            await asyncio.sleep(0.05)
        [error] = [result for result in await asked if isinstance(result, RequestError)]
        assert held
        assert "worker 1 is frozen" in str(error)
        await wait_until_idle(engine)

        await restarted(engine, 1)
        assert not any(isinstance(result, Exception) for result in await both())
        assert (await wait_until_idle(engine)).workers[1].steps
        assert (await reported(engine))("workers_down") == 0

        # Once while it serves, and once while it loads.
        os.kill(pid := engine.worker_pids[1], signal.SIGKILL)
        await until(lambda: engine.worker_pids[1] != pid)

        os.kill(engine.worker_pids[1], signal.SIGKILL)
        assert "after 2 restarts in a row" in await engine.wait_for_failure()
