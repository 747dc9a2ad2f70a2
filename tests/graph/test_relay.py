import asyncio

import numpy as np
import pytest
import torch

from tests.support.checkpoints import greedy
from tests.support.engines import (
    DEVICES,
    chunks_of,
    engine_for,
    request_for,
    streaming,
    wait_until_idle,
)
from tests.toys.relay import SAMPLE_RATE, TALKER_START

BOTH = ["text", "audio"]
LAYOUTS = {
    "one worker": {},
    "a worker per stage": {"layout": ["Thinker", "Talker", "Codec"]},
    "prefill apart": {
        "layout": ["Thinker Talker:prefill", "Thinker Talker Codec:decode,codec_chunk"]
    },
    # Two lockstep nodes on one pool, whose follower also schedules a node of its own.
    "lockstep": {
        "node_groups": [
            {"node_names": ["Thinker", "Talker"], "ranks": [0, 1], "tp_size": 2},
            {"node_names": ["Codec"], "ranks": [1]},
        ],
        "rank_devices": {1: 0},
    },
}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=LAYOUTS)
async def engine(request, tiny_llama, device):
    layout, model = LAYOUTS[request.param], "tests.toys.relay:Relay"
    async with engine_for(model, tiny_llama[0], device=device, dtype="float32", **layout) as engine:
        yield engine
        await wait_until_idle(engine)


def expected_audio(reference, text):
    embed, codes = reference.get_input_embeddings().weight, []
    inputs = embed[TALKER_START]
    code = reference(inputs_embeds=inputs[None]).logits[0, -1].argmax()
    for token in text:
        inputs = torch.cat([inputs, (embed[code] + embed[token])[None]])
        code = reference(inputs_embeds=inputs[None]).logits[0, -1].argmax()
        codes.append(int(code))
    return [
        np.sin(sum(codes[max(0, i - 2) : i + 1]) + sum(codes[: i - i % 4]))
        for i in range(len(codes))
    ]


def text_and_audio(chunks):
    pcm = b"".join(chunk.data for chunk in chunks if chunk.modality == "audio")
    return [t for chunk in chunks for t in chunk.token_ids], np.frombuffer(pcm, "<i2") / 32767


async def test_three_stages_match_transformers(engine, tiny_llama):
    reference = tiny_llama[1]
    cases = [([40 + count, 5, 6], count) for count in (1, 3, 4, 5, 8, 34)]
    replies = await asyncio.gather(
        *(chunks_of(engine, raw=ids, outputs=BOTH, max_output_tokens=count) for ids, count in cases)
    )
    for (ids, count), chunks in zip(cases, replies, strict=True):
        text, audio = text_and_audio(chunks)
        assert text == greedy(reference, ids, count)
        np.testing.assert_allclose(audio, expected_audio(reference, text), atol=1e-4)
        assert chunks[-1].finish_reason == ("length" if len(text) == count else "stop")
        assert {c.metadata["sample_rate"] for c in chunks if c.modality == "audio"} == {SAMPLE_RATE}


async def test_audio_starts_before_the_text_ends(engine):
    asked, heard = {"raw": [4], "outputs": BOTH, "max_output_tokens": 300}, False
    async with streaming(engine, **asked, ignore_eos=True) as chunks:
        async for chunk in chunks:
            heard |= chunk.modality == "audio"
            if heard and chunk.token_ids:
                break
        else:
            pytest.fail("no text came after the first audio")
    await wait_until_idle(engine)


async def test_an_empty_first_stage_ends_the_others(engine, tiny_llama):
    first_token = greedy(tiny_llama[1], [9, 9], 1)
    [chunk] = await chunks_of(engine, raw=[9, 9], outputs=BOTH, stop_token_ids=first_token)
    assert (chunk.data, chunk.finish_reason) == (b"", "stop")


async def test_output_does_not_depend_on_the_readers_speed(engine):
    asked = {"raw": [4], "outputs": BOTH, "max_output_tokens": 60, "ignore_eos": True}
    text, audio = text_and_audio(await chunks_of(engine, **asked))
    chunks = engine.generate(request_for(**asked))
    first = await anext(chunks)
    await wait_until_idle(engine, seconds=120)
    slow_text, slow_audio = text_and_audio([first] + [chunk async for chunk in chunks])
    assert (slow_text, slow_audio.tolist()) == (text, audio.tolist())


async def test_aborts_leave_nothing_behind(engine):
    async def abort_after(delay):
        async with streaming(engine, raw=[4], outputs=BOTH, ignore_eos=True):
            await asyncio.sleep(delay)

    await asyncio.gather(*(abort_after(index / 100) for index in range(12)))
    assert (await wait_until_idle(engine)).running == 0
