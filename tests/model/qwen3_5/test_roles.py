"""A prompt's cache, positions and recurrent state go from one engine to another."""

import asyncio
import contextlib

import pytest

from tests.engine.test_handoff import SEEDED, answer, question
from tests.support.engines import engine_for, request_for, wait_until_idle
from tests.support.namespace import isolated

pytestmark = pytest.mark.slow


@isolated
async def test_one_engine_goes_on_from_another(caplog):
    """Qwen3-VL's taps take the same way, and share this test's namespace."""
    for family, role in (("qwen3_5", "prefill"), ("qwen3_vl", "encode")):
        first, decoder = engines = [engine_for(family, "tiny", role=r) for r in (role, "decode")]
        async with contextlib.AsyncExitStack() as running:
            await asyncio.gather(*map(running.enter_async_context, engines))
            requests = [question("red", prefix_cache=False), request_for("No picture.", **SEEDED)]
            divided = [await answer(decoder, r, await first.hand_off(r)) for r in requests]
            assert "vit_encoder" not in (await wait_until_idle(decoder)).workers[0].largest_batch
            assert "handoff" not in caplog.text.replace("Handoffs", "")
            for request, (tokens, logprobs) in zip(requests, divided, strict=True):
                assert (tokens, logprobs.expected) == await answer(decoder, request)
            await wait_until_idle(first)
