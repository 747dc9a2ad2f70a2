import asyncio

import numpy as np
import pytest
import torch

from mstar.errors import BadRequest, RequestError
from mstar.protocol import Media
from tests.support.checkpoints import WIDTH
from tests.support.engines import chunks_of, engine_for, request_for, wait_until_idle
from tests.support.samples import recording

FRAMES = np.random.default_rng(0).uniform(-0.5, 0.5, (20, WIDTH)).astype(np.float32)
HANG_UP = np.full((1, WIDTH), 0.95, np.float32)


@pytest.fixture(
    scope="module", params=[[], ["ear", "LLM:listen", "LLM:recall"]], ids=["one", "three"]
)
async def engine(request, tiny_llama):
    model = "tests.toys.listener:Listener"
    settings = {"timeout": 2, "max_concurrent_requests": 3}
    async with engine_for(model, tiny_llama[0], request.param, **settings) as engine:
        yield engine
        await wait_until_idle(engine)


def audio(frames):
    return Media("audio", recording(frames.reshape(-1), subtype="FLOAT"))


def states(chunks):
    return np.frombuffer(b"".join(chunk.data for chunk in chunks), "<f4").reshape(-1, WIDTH)


def assert_heard(chunks, frames, reference):
    heard = torch.tensor(2 * frames) + torch.arange(len(frames))[:, None]
    inputs = torch.cat([heard, reference.get_input_embeddings().weight[:1]])
    expected = reference.model(inputs_embeds=inputs[None]).last_hidden_state[0]
    np.testing.assert_allclose(states(chunks), expected, atol=1e-3)


async def test_each_frame_is_answered_before_the_next_is_sent(engine, tiny_llama):
    call = await engine.open_call(request_for())
    reply, chunks = call.chunks(), []
    for frame in FRAMES:
        assert await call.append(audio(frame))
        chunks.append(await anext(reply))
    await call.end_input()
    assert_heard(chunks + [chunk async for chunk in reply], FRAMES, tiny_llama[1])


async def test_whole_input_gives_the_same_in_a_batch(engine, tiny_llama):
    counts = (20, 16, 3, 17)
    replies = await asyncio.gather(*(chunks_of(engine, audio(FRAMES[:n])) for n in counts))
    for count, chunks in zip(counts, replies, strict=True):
        assert_heard(chunks, FRAMES[:count], tiny_llama[1])


async def test_a_device_side_stop_rolls_back_the_step_that_ran_ahead(engine, tiny_llama):
    heard = np.concatenate([FRAMES[:15], HANG_UP])
    call = await engine.open_call(request_for())
    await call.append(audio(np.concatenate([heard, FRAMES])))
    assert_heard([chunk async for chunk in call.chunks()], heard, tiny_llama[1])
    assert not await call.append(audio(FRAMES))
    await wait_until_idle(engine)


async def test_a_call_with_no_input_ends_cleanly(engine):
    [chunk] = await chunks_of(engine)
    assert (chunk.data, chunk.finish_reason) == (b"", "stop")


async def test_bad_input_ends_the_call(engine):
    call = await engine.open_call(request_for())
    with pytest.raises(BadRequest, match="did you mean 'audio_in'"):
        await call.append(audio(FRAMES), "audio")
    with pytest.raises(BadRequest):
        await anext(call.chunks())


@pytest.mark.slow
async def test_input_restarts_the_timeout(engine):
    call = await engine.open_call(request_for())
    for frame in FRAMES[:3]:
        await asyncio.sleep(0.9)
        assert await call.append(audio(frame))
    with pytest.raises(RequestError, match="timed out") as raised:
        _ = [chunk async for chunk in call.chunks()]
    assert raised.value.status == 504


async def test_past_the_cap_a_call_is_refused_and_a_request_waits(engine):
    calls = [await engine.open_call(request_for()) for _ in range(3)]
    with pytest.raises(RequestError, match="max_concurrent_requests") as raised:
        await engine.open_call(request_for())
    assert raised.value.status == 503
    queued = asyncio.create_task(chunks_of(engine, audio(FRAMES[:2])))
    await asyncio.sleep(0.2)
    assert (await engine.stats()).waiting == 1
    for call in calls:
        call.abort()
    assert len(states(await queued)) == 3
