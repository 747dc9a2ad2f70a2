"""Live transcription with real weights: Silero finds the turns, and Whisper hears them."""

import asyncio
import difflib

import numpy as np
import pytest
import soxr
from openai.types.realtime import SessionCreatedEvent

from tests.support.checkpoints import WHISPER
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.manual import example, run_python
from tests.support.realtime import of_type, realtime
from tests.support.samples import words
from tests.support.speech import RATE, read_clip

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def port(clips):
    async with engine_for("whisper", WHISPER) as engine, client_of(engine) as http:
        yield http.base_url.port
        await wait_until_idle(engine)


def dictation(clips):
    """At 24 kHz, with a second of faint noise around each clip, and when each is spoken."""
    noise = np.random.default_rng(0).normal(0, 0.002, RATE).astype(np.float32)
    parts, spans = [noise], []
    for path, _ in clips:
        (samples, times), offset = read_clip(path), sum(map(len, parts)) / RATE
        spans.append((1000 * (offset + times[0][1]), 1000 * (offset + times[-1][2])))
        parts += [samples, noise]
    return (soxr.resample(np.concatenate(parts), RATE, 24_000) * 32767).round(), spans


async def test_openais_client_gets_each_sentence_as_a_turn(port, clips):
    sound, spans = dictation(clips)
    async with realtime(port, intent="transcription") as call:
        SessionCreatedEvent.model_validate(call.created)
        await call.update(
            type="transcription",
            audio={"input": {"transcription": {"model": "whisper-1", "language": "en"}}},
            include=["item.input_audio_transcription.logprobs"],
        )
        speaking = asyncio.create_task(call.say(sound, piece=2400))
        events = await call.until("transcription.completed", len(clips))
        await speaking
    turns = (of_type(events, kind) for kind in ("started", "stopped", "completed"))
    for started, stopped, done, (_, text), (first, last) in zip(*turns, clips, spans, strict=True):
        # The defaults add 300 ms before a turn and 500 after it.
        assert started["audio_start_ms"] + 300 == pytest.approx(first, abs=200)
        assert stopped["audio_end_ms"] - 500 == pytest.approx(last, abs=200)
        assert difflib.SequenceMatcher(None, words(done["transcript"]), words(text)).ratio() > 0.8
        deltas = [e["delta"] for e in of_type(events, "delta") if e["item_id"] == done["item_id"]]
        tokens = [entry["token"] for entry in done["logprobs"]]
        assert "".join(deltas) == done["transcript"] == "".join(tokens).lstrip()


async def test_a_turn_that_the_model_refuses_fails_alone(port, clips):
    sound, _ = dictation(clips[:1])
    async with realtime(port) as call:
        await call.update(audio={"input": {"transcription": {"language": "xx"}}})
        await call.say(sound)
        assert "language" in (await call.until("transcription.failed"))[-1]["error"]["message"]
        await call.update(audio={"input": {"transcription": {"language": None}}})
        await call.say(sound)
        assert "young man" in (await call.until("transcription.completed"))[-1]["transcript"]


async def test_the_manuals_example_runs(port, clips):
    code = example("guides/live.md", "Transcription").replace("localhost:8000", f"127.0.0.1:{port}")
    assert "young man" in await run_python(code.replace("speech.wav", str(clips[0][0])))
