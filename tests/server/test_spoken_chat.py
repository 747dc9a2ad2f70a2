"""Speech in chat replies, through the `openai` package with its strict checks on."""

import base64

import numpy as np
import openai
import pytest

from mstar.engine import Telemetry
from mstar.media import decode_audio
from mstar.protocol import Media
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.metrics import Scrape
from tests.toys.studio import FRAME, LEVELS, SAMPLE_RATE

HELLO = [{"role": "user", "content": "Hello there"}]
ASKED = {"model": "test", "messages": HELLO, "modalities": ["text", "audio"], "max_tokens": 20}
SECONDS = 20 * FRAME / SAMPLE_RATE


@pytest.fixture(scope="module")
async def engine():
    async with engine_for("tests.toys.studio:Studio", "tiny") as engine:
        yield engine
        await wait_until_idle(engine)


@pytest.fixture(scope="module")
async def chat(engine):
    async with client_of(engine) as http:
        url = str(http.base_url.join("/v1"))
        yield openai.AsyncOpenAI(
            base_url=url, api_key="none", max_retries=0, _strict_response_validation=True
        ).chat.completions


def assert_hums(data, kind, voice):
    sound = base64.b64decode(data, validate=True)
    if kind == "pcm16":
        samples, rate = np.frombuffer(sound, "<i2") / 32767, 24_000
    else:
        samples, rate = decode_audio(Media("audio", sound), SAMPLE_RATE, 5), SAMPLE_RATE
    lossy = kind in ("mp3", "opus", "aac")
    assert len(samples) / rate == pytest.approx(SECONDS, abs=0.3 if lossy else 0)
    # Lossy codecs remove a constant level.
    assert lossy or np.median(samples) == pytest.approx(LEVELS[voice], abs=1e-3)


@pytest.mark.parametrize("kind", ["wav", "pcm16", "mp3", "flac", "opus", "aac"])
async def test_every_format_whole_and_streamed(chat, kind):
    asked = ASKED | {"audio": {"voice": "high", "format": kind}}
    whole = await chat.create(**asked)
    async with chat.stream(**asked) as stream:
        pieces = [e.chunk.choices[0].delta.audio async for e in stream if e.type == "chunk"]
        streamed = stream.current_completion_snapshot
    for reply in (whole, streamed):
        message = reply.choices[0].message
        assert message.content == message.audio.transcript == "Hello there"
        assert (len(message.audio.id), message.audio.expires_at >= reply.created) == (38, True)
        assert_hums(message.audio.data, kind, "high")
    apart = [base64.b64decode(piece.data) for piece in pieces if piece.data]
    assert len(apart) > 1
    assert b"".join(apart) == base64.b64decode(message.audio.data)


async def test_each_choice_has_its_own_file(chat):
    reply = await chat.create(**ASKED | {"modalities": ["audio"]}, n=2)
    for choice in reply.choices:
        assert choice.message.audio.transcript == "Hello there"
        assert_hums(choice.message.audio.data, "wav", "low")
    assert len({choice.message.audio.id for choice in reply.choices}) == 2


async def test_a_spoken_reply_can_be_sent_back(chat):
    message = (await chat.create(**ASKED)).choices[0].message
    for earlier in (message, message.model_copy(update={"content": None})):
        reply = await chat.create(model="test", messages=[*HELLO, earlier])
        assert reply.choices[0].message.content == "Hello there Hello there"
        assert reply.choices[0].message.audio is None


async def test_leaving_a_stream_aborts_it(engine, chat):
    asked = ASKED | {"max_tokens": 10**6, "audio": {"voice": {"id": "low"}, "format": "mp3"}}
    async with await chat.create(**asked, stream=True) as stream:
        async for event in stream:
            if event.choices[0].delta.audio.data:
                break
    await wait_until_idle(engine)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"audio": {"voice": "hihg"}}, "did you mean 'high'"),
        ({"audio": {"format": "ogg"}}, "audio.format"),
        ({"audio": {"vioce": "low"}}, "vioce"),
        ({"audio": {"voice": "low"}, "voice": "high"}, "disagree"),
        ({"audio": {"voice": "low"}, "modalities": ["text"]}, "'modalities'"),
        ({"modalities": ["audio", "image"]}, "modalities"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "keeps no audio"),
        ({"messages": [{"role": "user", "audio": {"id": "a"}}]}, "input_audio"),
    ],
)
async def test_what_cannot_be_honoured_gets_a_400(chat, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        await chat.create(**ASKED, extra_body=body)


async def test_speech_that_the_engine_cuts_is_reported_and_is_no_success():
    metrics = Telemetry(metrics=True)
    async with (
        engine_for("tests.toys.studio:Studio", "tiny", telemetry=metrics) as engine,
        client_of(engine) as http,
    ):
        body = {"messages": [{"role": "user", "content": "Hi"}], "modalities": ["text", "audio"]}
        reply = await http.post("/v1/chat/completions", json=body | {"runaway": True})
        assert reply.json()["choices"][0]["finish_reason"] == "length"
        scrape = Scrape((await http.get("/metrics")).text)
    assert scrape.by("requests_total", "outcome") == {"truncated": 1}
