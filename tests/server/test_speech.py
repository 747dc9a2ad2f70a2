import asyncio
import base64
import io
import json
import threading
import wave
from collections import Counter

import httpx
import numpy as np
import openai
import pytest

from mstar import AsyncMStarClient
from mstar.api.openai.speech import Speech
from mstar.engine import Telemetry
from mstar.errors import RequestError
from mstar.media import decode_audio
from mstar.media.sound.writer import AudioWriter
from mstar.protocol import Media
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.metrics import Scrape
from tests.toys.speaker import LETTER, LOUDNESS, RATE, SpeakerOptions, pitch, tones

SPEECH = "/v1/audio/speech"
ASKED = {"model": "tts-1", "voice": "alloy", "input": "Hello there. Bye."}
LIMITED = {"max_output_tokens": 5}
SPOKEN = "Hello there.Bye."


@pytest.fixture(scope="module")
async def engine():
    metrics = Telemetry(metrics=True)
    async with engine_for("tests.toys.speaker:Speaker", "tiny", telemetry=metrics) as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine, api_key="secret") as client:
        client.headers["authorization"] = "Bearer secret"
        yield client


@pytest.fixture(scope="module")
def speech(http):
    url = str(http.base_url.join("/v1"))
    return openai.AsyncOpenAI(
        base_url=url, api_key="secret", max_retries=0, _strict_response_validation=True
    ).audio.speech


def samples_of(pcm):
    return np.frombuffer(pcm, "<i2") / 32767


def assert_says(pcm, *text):
    np.testing.assert_allclose(samples_of(pcm), tones(*text), atol=1e-4)


async def events_of(speech, **fields):
    asked = ASKED | {"stream_format": "sse", "response_format": "pcm"} | fields
    async with speech.with_streaming_response.create(**asked) as reply:
        assert reply.headers["content-type"] == "text/event-stream"
        *lines, last = [line.removeprefix("data: ") async for line in reply.iter_lines() if line]
    assert last == "[DONE]"
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("kind", "media_type", "mark"),
    [
        (openai.omit, "audio/mpeg", b"ID3"),
        ("opus", "audio/ogg", b"OggS"),
        ("aac", "audio/aac", b"\xff\xf1"),
        ("flac", "audio/flac", b"fLaC"),
        ("wav", "audio/wav", b"RIFF"),
    ],
    ids=["mp3", "opus", "aac", "flac", "wav"],
)
async def test_every_format_holds_the_speech(speech, kind, media_type, mark, stream):
    reply = await speech.create(**ASKED, response_format=kind, extra_body={"stream": stream})
    headers = reply.response.headers
    assert (headers["content-type"], "content-length" in headers) == (media_type, not stream)
    assert reply.content.startswith(mark)
    samples, expected = decode_audio(Media("audio", reply.content), RATE, 60), tones(SPOKEN)
    assert np.correlate(samples, expected).max() == pytest.approx(expected @ expected, rel=0.1)


async def test_a_wav_has_one_header_that_is_exact_when_whole(speech):
    streamed = await speech.create(**ASKED, response_format="wav")
    whole = await speech.create(**ASKED, response_format="wav", extra_body={"stream": False})
    with wave.open(io.BytesIO(whole.content)) as file:
        assert file.getnframes() == len(SPOKEN) * LETTER
    assert streamed.content[40:44] == b"\xff" * 4
    assert_says(streamed.content[44:], SPOKEN)


async def test_sse_sends_events_and_usage(speech):
    *deltas, done = await events_of(speech)
    assert {event["type"] for event in deltas} == {"speech.audio.delta"}
    assert_says(b"".join(base64.b64decode(event["audio"]) for event in deltas), SPOKEN)
    usage = {"input_tokens": 17, "output_tokens": 16, "total_tokens": 33}
    assert done == {"type": "speech.audio.done", "usage": usage, "finish_reason": "stop"}


async def test_a_cut_is_reported(speech):
    assert (await events_of(speech, extra_body=LIMITED))[-1]["finish_reason"] == "length"
    for options, reason in (({}, "stop"), (LIMITED, "length")):
        reply = await speech.create(**ASKED, extra_body=options | {"stream": False})
        assert reply.response.headers["x-finish-reason"] == reason


@pytest.fixture
def runaway(engine, monkeypatch):
    """The model cuts each sentence after five letters, whatever the request says."""
    prepare = engine.model.prepare
    monkeypatch.setattr(
        engine.model, "prepare", lambda request, _: prepare(request, SpeakerOptions(**LIMITED))
    )


async def outcomes(http):
    return Counter(Scrape((await http.get("/metrics")).text).by("requests_total", "outcome"))


@pytest.mark.parametrize("limit", [{}, {"max_output_tokens": 100}])
async def test_a_cut_by_the_engine_breaks_the_stream_and_is_no_success(http, runaway, limit):
    before, parts = await outcomes(http), []
    asked = ASKED | limit | {"response_format": "pcm"}
    async with http.stream("POST", SPEECH, json=asked) as reply:
        with pytest.raises(httpx.RemoteProtocolError):  # noqa: PT012
            async for part in reply.aiter_bytes():
                parts.append(part)
    assert_says(b"".join(parts), "HelloBye.")
    whole = await http.post(SPEECH, json=asked | {"stream": False})
    assert whole.headers["x-finish-reason"] == "length"
    assert await outcomes(http) - before == {"truncated": 2}


async def test_a_stream_ends_cleanly_at_the_limit_that_its_request_set(http, speech):
    before = await outcomes(http)
    reply = await speech.create(**ASKED, response_format="pcm", extra_body=LIMITED)
    assert_says(reply.content, "HelloBye.")
    assert await outcomes(http) - before == {"success": 1}


async def test_generate_marks_a_cut(http, runaway):
    reply = await http.post("/generate", data={"text": "Hello there."})
    metadata = json.loads(reply.text.splitlines()[-1])["metadata"]
    assert (metadata["finish_reason"], metadata["truncated"]) == ("length", True)


async def test_the_sdk_learns_of_a_cut(http, runaway):
    async with AsyncMStarClient(str(http.base_url), api_key="secret") as client:
        with pytest.warns(UserWarning, match="was cut"):
            assert (await client.tts("Hello there.")).finish_reason == "length"
        assert (await client.generate(text="Hello there.")).finish_reason == "length"
        parts = []
        with pytest.raises(RequestError, match="was cut"):  # noqa: PT012
            async for event in client.stream(text="Hello there."):
                parts.append(event.pcm)
    assert_says(b"".join(parts), "Hello")


async def test_voices(http, speech):
    listed = (await http.get("/v1/audio/voices")).json()
    assert listed == {"voices": ["soft", "loud"], "default": "soft"}
    for voice in ("loud", "onyx", {"id": "loud"}):
        reply = await speech.create(**ASKED | {"voice": voice}, response_format="pcm")
        assert_says(reply.content, SPOKEN, LOUDNESS["loud"])


async def test_speed_stretches_time_for_a_model_without_it(speech):
    reply = await speech.create(**ASKED | {"input": "a" * 20}, response_format="pcm", speed=2)
    samples = samples_of(reply.content)
    assert len(samples) == 10 * LETTER == RATE
    assert np.abs(np.fft.rfft(samples)).argmax() == pitch("a")


async def test_a_model_with_speed_and_instructions_gets_them():
    async with engine_for("tests.toys.speaker:Actor", "tiny") as engine:
        asked = {"input": "Hi.", "instructions": "Ahem.", "speed": 2, "response_format": "pcm"}
        pcm = await Speech(engine, "m", asked).whole()
    assert_says(pcm, "Ahem.Hi.", LOUDNESS["soft"], LETTER // 2)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": " \n"}, "input is empty"),
        ({"input": None}, "input"),
        ({"input": ["a"]}, "input"),
        ({"voice": "lout"}, "did you mean 'loud'"),
        ({"voice": {"name": "loud"}}, "voice"),
        ({"speed": 0.2}, "speed"),
        ({"speed": 4.5}, "speed"),
        ({"response_format": "ogg"}, "mp3, opus"),
        ({"response_format": []}, "response_format"),
        ({"stream_format": "json"}, "stream_format"),
        ({"stream_format": "sse", "stream": False}, "sse"),
        ({"sed": 1}, "did you mean 'seed'"),
        ({"seed": "one"}, "seed"),
    ],
)
async def test_bad_fields_are_named(http, fields, cause):
    reply = await http.post(SPEECH, json=ASKED | fields)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


async def test_a_model_that_does_not_speak_answers_404(engine, http, monkeypatch):
    monkeypatch.setattr(engine.model, "tasks", ())
    assert (await http.post(SPEECH, json=ASKED)).status_code == 404
    assert (await http.get("/v1/audio/voices")).status_code == 404


async def test_a_failure_never_looks_like_the_end(http, speech):
    late = "x" * 90 + "#"
    with pytest.raises(openai.InternalServerError, match="lost its voice"):
        await speech.create(**ASKED | {"input": "#"}, response_format="wav")
    with pytest.raises(httpx.RemoteProtocolError):
        await http.post(SPEECH, json={"input": late, "response_format": "wav"})
    assert "lost its voice" in (await events_of(speech, input=late))[-1]["error"]["message"]


@pytest.mark.parametrize("kind", ["pcm", "mp3", "opus"])
async def test_audio_comes_before_the_end_and_a_disconnect_aborts(engine, speech, kind):
    endless = ASKED | {"input": "Never~", "response_format": kind}
    async with speech.with_streaming_response.create(**endless) as reply:
        parts = reply.iter_bytes(4000)
        assert len(await anext(parts)) == 4000
        assert (await engine.stats()).running == 1
    await wait_until_idle(engine)


async def test_a_disconnect_aborts_a_whole_reply(engine, speech):
    with pytest.raises(openai.APITimeoutError):
        await speech.create(**ASKED | {"input": "~"}, extra_body={"stream": False}, timeout=0.5)
    await wait_until_idle(engine)


async def test_a_slow_encoder_holds_up_nobody_else(http, speech, monkeypatch):
    entered, resume, write = threading.Event(), threading.Event(), AudioWriter.write

    def stuck(writer, pcm):
        entered.set()
        assert resume.wait(30)
        return write(writer, pcm)

    monkeypatch.setattr(AudioWriter, "write", stuck)
    asked = asyncio.ensure_future(speech.create(**ASKED))
    await asyncio.to_thread(entered.wait, 30)
    assert (await http.get("/health")).status_code == 200
    resume.set()
    assert (await asked).content
