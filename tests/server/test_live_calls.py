"""Live calls on /generate/ws."""

import asyncio
import base64
import contextlib
import itertools
import os

import msgspec
import numpy as np
import pytest
import soxr
from websockets.asyncio.client import connect

from mstar import AsyncMStarClient, MStarClient
from mstar.client import AudioBuffer, AudioChunk, TextChunk
from mstar.engine.outputs import buffer
from mstar.errors import RequestError
from mstar.protocol import Media
from tests.support.engines import engine_for, request_for, wait_until_idle
from tests.support.http import client_of
from tests.support.manual import example, run_python
from tests.support.samples import circle, encoded, recording, tone
from tests.support.servers import wait_for
from tests.toys.listener import FRAME, MAX_FRAMES, RATE

BARE = {"sample_rate": RATE}


@pytest.fixture(scope="module")
async def engine():
    limits = {"max_concurrent_requests": 3, "max_call_input_mb": 1}
    async with engine_for("tests.toys.listener:Echo", "tiny", **limits) as engine:
        yield engine


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine, api_key="secret") as http:
        yield http


class Line:
    def __init__(self, socket, codec):
        self.socket, self._codec = socket, codec

    async def send(self, request_id="call", **fields):
        frame = self._codec.encode({"request_id": request_id} | fields)
        await self.socket.send(frame, text=self._codec is msgspec.json)

    async def say(self, level, frames=1, **fields):
        files = [{"data": pcm(level, frames)}]
        await self.send(append={"files": files, "model_kwargs": BARE}, **fields)

    async def next(self):
        frame = await asyncio.wait_for(self.socket.recv(), 60)
        assert isinstance(frame, str) == (self._codec is msgspec.json)
        reply = self._codec.decode(frame)
        if isinstance(reply.get("data"), str):
            reply["data"] = base64.b64decode(reply["data"])
        return reply

    async def rest(self):
        """The data up to the next finish or error, and that."""
        data = b""
        while "data" in (reply := await self.next()):
            data += reply["data"]
        return data, reply


@contextlib.asynccontextmanager
async def dial(http, codec=msgspec.msgpack):
    url, key = f"ws://127.0.0.1:{http.base_url.port}/generate/ws", "Bearer secret"
    options = {"proxy": None, "compression": None, "max_queue": 1, "close_timeout": 0}
    async with connect(url, additional_headers={"Authorization": key}, **options) as socket:
        yield Line(socket, codec)


@pytest.fixture
async def line(engine, http):
    async with dial(http) as line:
        yield line
    await wait_until_idle(engine)


def pcm(level, frames=1):
    return np.full(frames * FRAME, level, "<i2").tobytes()


def wav(level, frames=1):
    return recording(np.frombuffer(pcm(level, frames), "<i2"), RATE)


def finished(request_id="call"):
    return {"request_id": request_id, "finish": True}


def is_dropped(reply):
    return reply.keys() == {"request_id", "append", "error"} and reply["append"] is True


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack], ids=["json", "msgpack"])
async def test_each_form_of_append_is_answered_before_the_next(http, codec):
    async with dial(http, codec) as line:
        await line.send(files=[{"data": wav(1)}], model_kwargs={"seed": 7})
        assert (await line.next())["data"] == pcm(-1)
        for level, append in {
            2: [{"name": "a.wav", "data": wav(2)}],
            3: {"files": [{"data": wav(3), "stream": "audio_in"}], "text": None},
            4: {"files": [{"data": pcm(4)}], "model_kwargs": BARE | {"seed": 7}},
        }.items():
            await line.send(append=append)
            assert (await line.next())["data"] == pcm(-level)
        await line.say(5)
        await line.say(6, frames=0, end_input=True)
        assert await line.rest() == (pcm(-5), finished())


async def test_calls_share_a_socket_and_keep_their_order(line):
    heard = {"a": b"", "b": b""}
    for name in heard:
        await line.send(name)
    for level in range(1, 101):
        await line.say(level, request_id="a")
        await line.say(-level, request_id="b")
    for name in heard:
        await line.send(name, end_input=True)
    finishes = 0
    while finishes < 2:
        reply = await line.next()
        heard[reply["request_id"]] += reply.get("data", b"")
        finishes += "data" not in reply
    assert heard["a"] == b"".join(pcm(-level) for level in range(1, 101))
    assert heard["b"] == b"".join(pcm(level) for level in range(1, 101))


async def test_sound_in_uneven_pieces_gives_what_the_whole_gives(line):
    said = (tone(0.503, 44_100) * 32767).astype(np.int16)
    await line.send(files=[{"data": recording(said, 44_100)}], end_input=True)
    whole, _ = await line.rest()
    await line.send()
    for start, end in itertools.pairwise([0, 1, 500, 7001, 7100, len(said)]):
        await line.send(append=[{"data": recording(said[start:end], 44_100)}])
    await line.send(end_input=True)
    assert await line.rest() == (whole, finished())
    expected = soxr.resample(-said.astype(np.float32), 44_100, RATE)
    padded = np.pad(expected, (0, -len(expected) % FRAME))
    np.testing.assert_allclose(np.frombuffer(whole, "<i2"), padded, atol=2)


async def test_streams_end_one_by_one(line):
    await line.send(text="Hello", output_modalities="audio,text")
    assert (await line.next())["data"] == b"Hello"
    await line.send(end_input=["audio_in"])
    await line.say(1)
    assert is_dropped(await line.next())
    await line.send(append={"text": " there"}, end_input=["text_in"])
    assert await line.rest() == (b" there", finished())


async def test_files_with_no_id_are_a_whole_request(line):
    await line.send(None, files=[{"data": wav(1)}])
    data, last = await line.rest()
    assert (data, last["finish"]) == (pcm(-1), True)
    for fields in ({}, {"append": []}):
        await line.send(None, **fields)
        reply = await line.next()
        assert (reply["status"], "request_id" in reply["error"]) == (400, True)


async def test_late_and_stray_appends_end_nothing(http, line):
    await line.send(files=[{"data": wav(1)}])
    await line.next()
    async with dial(http) as other:
        await other.say(9, end_input=True)
        assert is_dropped(await other.next())
        for sender in (other, line):
            await sender.send()
            assert (await sender.next())["status"] == 409
    await line.say(2, end_input=True)
    assert await line.rest() == (pcm(-2), finished())
    await line.say(3)
    assert is_dropped(await line.next())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"append": [{"data": b"RIFF....WAVE"}]}, "corrupt"),
        ({"append": [{"data": b"junk"}]}, "is not a picture, a recording or a video"),
        ({"append": [{"data": encoded(circle())}]}, "takes no image"),
        ({"append": [{"data": wav(1), "stream": "audio"}]}, "did you mean 'audio_in'"),
        ({"append": {"file": []}}, "did you mean 'files'"),
        ({"append": 5}, "append"),
        ({"append": [], "text": "Hi"}, "unknown key 'text'"),
        ({"append": {"model_kwargs": {"seed": 1}}}, "only the opening message can set 'seed'"),
        ({"append": {"model_kwargs": {"sample_rat": 1}}}, "did you mean 'sample_rate'"),
        ({"append": {"files": [{"data": b"odd"}], "model_kwargs": BARE}}, "whole 16-bit"),
        ({"append": {"files": [{"data": wav(1)}], "model_kwargs": BARE}}, "for a WAV file"),
        ({"end_input": ["video_in"]}, "unknown stream"),
        ({"append": [{"data": wav(0, MAX_FRAMES + 1)}]}, "max_items"),
        ({"append": {"text": "x" * (2**20 + 1)}}, "max_call_input_mb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_append_ends_its_call_and_no_other(line, fields, cause):
    await line.send("other")
    await line.send()
    await line.send(**fields)
    reply = await line.next()
    assert (reply["request_id"], reply["status"], cause in reply["error"]) == ("call", 400, True)
    await line.say(1, request_id="other", end_input=True)
    assert await line.rest() == (pcm(-1), finished("other"))


async def test_the_padded_last_frame_counts_toward_the_limit(line):
    await line.send(model_kwargs={"max_output_tokens": MAX_FRAMES + 1}, output_modalities="text")
    sound = recording(np.zeros(MAX_FRAMES * FRAME + 1), RATE)
    await line.send(append=[{"data": sound}], end_input=True)
    assert "max_items" in (await line.rest())[1]["error"]


async def test_past_the_cap_a_call_gets_a_503_and_a_hang_up_makes_room(engine, http, line):
    async with dial(http) as busy:
        for name in "abc":
            await busy.send(name, files=[{"data": wav(1)}])
            await busy.next()
        await line.send()
        await line.say(1)
        refusal, late = await line.next(), await line.next()
        assert (refusal["status"], is_dropped(late)) == (503, True)
        busy.socket.transport.abort()
    await wait_until_idle(engine)
    await line.send()
    await line.say(1, end_input=True)
    assert await line.rest() == (pcm(-1), finished())


async def test_a_silent_client_gets_a_504(engine, line, monkeypatch):
    await line.send()
    monkeypatch.setattr(engine._input_processor, "timeout", 0.5)
    await line.say(1)
    assert (await line.rest())[1]["status"] == 504


async def test_a_client_that_stops_reading_loses_its_call_and_harms_no_other(engine, http, line):
    # Each frame brings half a MiB, and they come to twice the limit.
    times = 2**19 // len(pcm(0))
    await line.send(model_kwargs={"times": times})
    await line.say(1)
    await line.next()
    await line.say(1, frames=4 * buffer.MAX_BYTES // 2**20)
    await wait_until_idle(engine, seconds=60)
    async with dial(http) as other:
        await other.send(files=[{"data": wav(1)}], end_input=True)
        assert await other.rest() == (pcm(-1), finished())
    data, last = await line.rest()
    assert (last["status"], "unread" in last["error"]) == (429, True)
    assert len(data) < buffer.MAX_BYTES


async def test_a_slow_reader_slows_the_input_and_loses_nothing(engine, monkeypatch):
    monkeypatch.setattr(buffer, "SLOWING_BYTES", 2_000)
    monkeypatch.setattr(buffer, "MAX_BYTES", 20_000)
    call, levels = await engine.open_call(request_for()), range(1, 121)
    reply = call.chunks()
    await call.append(Media("audio", wav(0)))
    await anext(reply)

    async def speak():
        for level in levels:
            await call.append(Media("audio", wav(level)))
            # Once the worker has answered this, the frame's echo has arrived or is about to.
            await engine.stats()
        await call.end_input()

    speaking, heard = asyncio.create_task(speak()), b""
    async for chunk in reply:
        heard += chunk.data
        await asyncio.sleep(0.02)
    await speaking
    assert heard == b"".join(pcm(-level) for level in levels)


async def test_a_client_may_send_everything_before_it_reads(engine, monkeypatch):
    monkeypatch.setattr(buffer, "SLOWING_BYTES", 0)
    monkeypatch.setattr(buffer, "_PATIENCE_SECONDS", 0.05)
    call = await engine.open_call(request_for(Media("audio", wav(0))))
    reply = call.chunks()
    await anext(reply)
    for level in range(20):
        await call.append(Media("audio", wav(level)))
    await call.end_input()
    heard = b"".join([chunk.data async for chunk in reply])
    assert heard == b"".join(pcm(-level) for level in range(20))


async def test_a_reply_that_is_never_read_is_bounded_too(engine, monkeypatch):
    monkeypatch.setattr(buffer, "MAX_BYTES", 2_000)
    call = await engine.open_call(request_for(Media("audio", wav(0, 50))))
    await wait_until_idle(engine)
    with pytest.raises(RequestError, match="unread"):
        await anext(call.chunks())


def sdk(http, kind=MStarClient, key="secret"):
    return kind(str(http.base_url), api_key=key)


async def test_the_sdk_polls_while_it_appends(engine, http):
    def talk():
        with sdk(http) as client, client.call(text="Hi", output_modalities="audio,text") as call:
            call.append(AudioBuffer(pcm(1), RATE), stream="audio_in")
            events = []
            wait_for(lambda: events.extend(call.poll()) or len(events) == 2, 60)
            call.end_input("audio_in")
            call.append(wav(2))
            call.append(text=" there")
            call.end_input()
            return events + list(call), call

    events, call = await asyncio.to_thread(talk)
    assert events == [TextChunk("Hi"), AudioChunk(pcm(-1), RATE), TextChunk(" there")]
    assert (call.finish_reason, call.dropped) == ("stop", 1)


async def test_the_async_sdk_hangs_up_and_raises_with_the_status(engine, http):
    async with sdk(http, AsyncMStarClient) as client:
        async with client.call(times=2) as call:
            await call.append(wav(1))
            assert await anext(aiter(call)) == AudioChunk(pcm(-1, 2), RATE)
        await wait_until_idle(engine)
        async with client.call() as call:
            await call.append(wav(0, MAX_FRAMES + 1))
            with pytest.raises(RequestError, match="max_items") as raised:
                await anext(aiter(call))
    assert raised.value.status == 400
    async with sdk(http, AsyncMStarClient, "wrong") as client:
        with pytest.raises(RequestError, match="API key") as raised:
            await client.call().__aenter__()
    assert raised.value.status == 401


async def test_the_manuals_example_runs_without_torch(http):
    code = example("guides/live.md", "SDK").replace("http://localhost:8000", str(http.base_url))
    code += "import sys; assert 'torch' not in sys.modules"
    printed = await run_python(code, env=os.environ | {"MSTAR_API_KEY": "secret"})
    assert (printed.count("AudioChunk"), "stop" in printed) == (10 * 640 // FRAME, True)
