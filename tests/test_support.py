"""The suite's cheap ways to start a worker are in effect. Without them it would only be slower."""

import psutil

from tests.conftest import HAS_GPU
from tests.support.engines import engine_for, reply_to

SEEDED = {"seed": 1, "temperature": 1, "max_output_tokens": 8, "ignore_eos": True}


async def test_a_thread_and_a_forked_process_give_the_same_reply():
    async with engine_for("llama", "tiny", processes=True) as engine:
        command = psutil.Process(engine.worker_pids[0]).cmdline()
        assert ("tests.support.forks" in command) != HAS_GPU
        expected = await reply_to(engine, "Hello", **SEEDED)
    children = set(psutil.Process().children())
    async with engine_for("llama", "tiny") as engine:
        assert set(psutil.Process().children()) <= children
        assert (await reply_to(engine, "Hello", **SEEDED)).token_ids == expected.token_ids
