import asyncio

import numpy as np
import pytest

from mstar.errors import RequestError
from tests.support.engines import chunks_of, engine_for, request_for, streaming, wait_until_idle
from tests.toys.speaker import tones

# Each is shorter than the one before, and so is finished first.
SENTENCES = ["x" * 40 + ".", "A somewhat long one.", "Brief one.", "Tiny.", "Ok.", "No.", "Go!"]
TEXT = " ".join(SENTENCES)


@pytest.fixture(scope="module")
async def engine():
    async with engine_for("tests.toys.speaker:Speaker", "tiny") as engine:
        yield engine
        await wait_until_idle(engine)


def assert_says(chunks, text):
    samples = np.frombuffer(b"".join(chunk.data for chunk in chunks), "<i2") / 32767
    np.testing.assert_allclose(samples, tones(text), atol=1e-4)


async def test_sentences_overlap_up_to_the_limit_and_arrive_in_order(engine):
    for ahead in (0, 1, 3):
        chunks = await chunks_of(engine, TEXT, ahead=ahead)
        assert_says(chunks, "".join(SENTENCES))
        assert (await wait_until_idle(engine)).workers[0].largest_batch["mouth"] == ahead + 1
    assert chunks[-1].finish_reason == "stop"


async def test_a_busy_server_does_not_work_ahead(engine):
    asked = (chunks_of(engine, TEXT) for _ in range(16))
    for chunks in await asyncio.gather(*asked):
        assert_says(chunks, "".join(SENTENCES))
    # The first few arrive at an idle server. Working ahead in all would fill batches of 64.
    assert (await wait_until_idle(engine)).workers[0].largest_batch["mouth"] < 40


async def test_a_stream_that_only_calls_feed_ends_with_its_turn(engine):
    assert_says(await chunks_of(engine, TEXT, at_once=True, ahead=1), "".join(SENTENCES))


async def test_a_cut_in_any_sentence_is_reported_and_the_rest_is_spoken(engine):
    chunks = await chunks_of(engine, "Ok. Far too long. No.", max_output_tokens=5)
    assert_says(chunks, "Ok.Far tNo.")
    assert chunks[-1].finish_reason == "length"


async def test_nothing_is_heard_from_beyond_a_failure(engine):
    chunks = []

    async def listen():
        async for chunk in engine.generate(request_for("x" * 30 + "#. Ok.")):
            chunks.append(chunk)

    with pytest.raises(RequestError, match="lost its voice"):
        await listen()
    assert_says(chunks, "x" * len(chunks))


async def test_an_abort_while_turns_wait_leaves_nothing(engine):
    async with streaming(engine, "Never~\n\n" * 9):
        pass
    await wait_until_idle(engine)
