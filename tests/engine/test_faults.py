import asyncio
import os
import signal
import time

import numpy as np
import pytest

from mstar.errors import RequestError, StartupError
from tests.support.engines import chunks_of, engine_for, streaming, wait_until_idle

MODEL = "tests.toys.faulty:Faulty"


@pytest.fixture(scope="module")
async def engine():
    async with engine_for(MODEL, "tiny", ["first", "second"], timeout=5) as engine:
        yield engine
        await wait_until_idle(engine)


def values(chunks):
    return np.frombuffer(chunks[0].data, "<f4")


async def test_large_tensors_cross_every_hop_and_are_released(engine):
    chunks = await chunks_of(engine, size=3_000_000)
    np.testing.assert_array_equal(values(chunks), np.arange(3_000_000) + 2)
    await wait_until_idle(engine)


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("forward", 500, "node 'first' failed: ValueError: a poisoned row"),
        ("refusal", 400, "the node refuses this"),
        ("result", 500, "cannot be sent"),
        ("input", 500, "cannot be sent"),
        ("limit", 500, "cannot be read"),
        ("program", 500, "ZeroDivisionError"),
        ("prepare", 500, "KeyError"),
    ],
)
async def test_a_fault_fails_its_request_alone(engine, fault, status, reason):
    # The first request keeps the worker busy, so that the others share a batch.
    busy = asyncio.create_task(chunks_of(engine))
    await asyncio.sleep(0.05)
    asked = (chunks_of(engine, fault=name) for name in ("", fault, ""))
    before, error, after = await asyncio.gather(*asked, return_exceptions=True)
    assert error.status == status
    assert reason in str(error)
    assert (
        values(before).tolist()
        == values(after).tolist()
        == values(await busy).tolist()
        == [2, 3, 4, 5]
    )
    await wait_until_idle(engine)


async def test_abort_by_id_and_reuse_of_the_id(engine):
    async with streaming(engine, fault="endless", request_id="a.1") as chunks:
        with pytest.raises(RequestError, match="in flight") as raised:
            await chunks_of(engine, request_id="a.1")
        assert raised.value.status == 409
        assert engine.abort("a.1")
        with pytest.raises(RequestError, match="aborted"):
            _ = [chunk async for chunk in chunks]
    assert not engine.abort("a.1")
    assert await chunks_of(engine, request_id="a.1")


@pytest.mark.slow
async def test_a_timeout_stops_the_work(engine):
    with pytest.raises(RequestError, match="timed out after 5 s"):
        await chunks_of(engine, fault="endless")
    await wait_until_idle(engine)


async def test_a_killed_worker_fails_open_requests_at_once():
    async with engine_for(MODEL, "tiny", ["first", "second"], max_concurrent_requests=2) as engine:
        asked = [asyncio.create_task(chunks_of(engine, fault="endless")) for _ in range(3)]
        await asyncio.sleep(0.3)
        os.kill(engine.worker_pids[1], signal.SIGKILL)
        killed = time.monotonic()
        errors = await asyncio.gather(*asked, return_exceptions=True)
        assert time.monotonic() - killed < 2
        assert [error.status for error in errors] == [503] * 3
        assert "worker 1 was killed by signal 9" in engine.health()
        with pytest.raises(RequestError, match="killed"):
            await chunks_of(engine)


async def test_a_workers_reason_for_not_starting_is_reported(tiny_llama, tmp_path):
    for path in tiny_llama[0].glob("*.json"):
        if "index" not in path.name:
            (tmp_path / path.name).write_bytes(path.read_bytes())
    with pytest.raises(StartupError, match=r"worker 0: .* has no weights"):
        await engine_for("llama", tmp_path).start()
