import asyncio
import contextlib
import inspect
import io
import json
import pickle
import re
import subprocess
import sys

import httpx
import numpy as np
import pytest
import soundfile
from PIL import Image

from mstar import AsyncMStarClient, MStarClient
from mstar.client import AudioBuffer, TextChunk, forms, replies
from mstar.client.results import to_event
from mstar.errors import RequestError
from tests.conftest import ROOT
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import b64, circle, encoded, recording, tone
from tests.toys.speaker import LETTER, LOUDNESS, RATE, tones

OPENING, *_SECTIONS = (ROOT / "docs/reference/sdk.md").read_text().split("\n## ")
EXAMPLES = {
    section.partition("\n")[0]: "\n".join(
        re.findall("```python\n(.*?)```", OPENING + section, re.S)
    )
    for section in _SECTIONS
}


async def run_examples(url, folder, *sections):
    """What they print. They run in a process of their own, which must never import torch."""
    code = "\n".join(EXAMPLES[name] for name in sections).replace("http://localhost:8000", url)
    command = [sys.executable, "-c", f"{code}\nimport sys; assert 'torch' not in sys.modules"]
    return await asyncio.to_thread(subprocess.check_output, command, cwd=folder, text=True)


class Threaded:
    """The sync client behind the async one's interface, so that one test covers both."""

    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        return lambda *args, **kwargs: asyncio.to_thread(
            getattr(self._client, name), *args, **kwargs
        )


async def both_clients(url):
    with MStarClient(url) as client:
        yield Threaded(client)
    async with AsyncMStarClient(url) as client:
        yield client


@contextlib.asynccontextmanager
async def served(model, weights, **options):
    async with engine_for(model, weights) as engine, client_of(engine, **options) as http:
        yield engine, str(http.base_url)
        await wait_until_idle(engine)


async def test_text_and_pictures_through_both_clients(tmp_path, monkeypatch):
    monkeypatch.setenv("MSTAR_API_KEY", "secret")
    (path := tmp_path / "circle.png").write_bytes(picture := encoded(circle(size=(60, 60))))
    asked = {"max_output_tokens": 8, "seed": None}

    def use_sync_client(url):
        with MStarClient(url) as client:
            assert client.health()
            files = (path, str(path), picture, ("b.png", picture), [picture])
            [text] = {client.chat("What?", images=images, **asked).text for images in files}
            events = client.generate(text="What?", images=path, stream=True, **asked)
            assert "".join(event.text for event in events) == text
            with contextlib.closing(client.stream(text="Hi", ignore_eos=True)) as endless:
                assert isinstance(next(endless), TextChunk)
        with pytest.raises(RequestError, match="API key") as raised:
            MStarClient(url, api_key="").chat("Hi")
        assert raised.value.status == 401
        return text

    async with served("smolvlm", "tiny", api_key="secret") as (engine, url):
        text = await asyncio.to_thread(use_sync_client, url)
        await wait_until_idle(engine, seconds=1)
        async with AsyncMStarClient(url) as client:
            reply = await client.chat("What?", images=path, **asked)
            assert (reply.text, reply.finish_reason, reply.usage["completion_tokens"]) == (
                text,
                "length",
                8,
            )
            events = await client.chat("What?", images=path, stream=True, **asked)
            assert "".join([event.text async for event in events]) == text
            with pytest.raises(RequestError, match="did you mean 'top_k'"):
                await client.chat("Hi", topk=1)
            events = client.stream(text="Hi", ignore_eos=True, request_id="doomed")
            await anext(events)
            engine.abort("doomed")
            with pytest.raises(RequestError, match="aborted"):
                _ = [event async for event in events]

        printed = await run_examples(url, tmp_path, "Text", "Asyncio", "Errors")
        assert "'completion_tokens': 20" in printed
        assert re.search("400 .* did you mean 'top_k'", printed)
    assert not MStarClient(url).health()


async def test_speech(tmp_path):
    async with served("tests.toys.speaker:Speaker", "tiny") as (_, url):
        async for client in both_clients(url):
            assert await client.voices() == ["soft", "loud"]
            audio = await client.tts("Hi. Bye.", voice="loud", seed=None)
            assert (len(audio), audio.sample_rate, audio.seconds) == (7 * LETTER, RATE, 0.7)
            np.testing.assert_allclose(
                audio.to_numpy(), tones("Hi.Bye.", LOUDNESS["loud"]), atol=1e-4
            )
            whole = await client.generate(text="Hi. Bye.", voice="loud", output_modalities="audio")
            assert whole.audio == audio
            faster = await client.tts("Hi. Bye.", speed=np.float32(2))
            assert faster.seconds == pytest.approx(0.35, abs=0.05)
            flac = await client.tts("Hi. Bye.", "loud", response_format="flac")
            assert soundfile.read(io.BytesIO(flac), dtype="int16")[0].tobytes() == audio.pcm
            for text, voice, status, reason in [
                ("Hi", "lout", 400, "did you mean 'loud'"),
                ("Hi. Oh #.", None, 500, "lost its voice"),
            ]:
                with pytest.raises(RequestError, match=f"^[^{{]*{reason}") as raised:
                    await client.tts(text, voice)
                assert raised.value.status == status
            with pytest.raises(RequestError) as raised:
                await client.transcribe(audio)
            assert raised.value.status == 404
        printed = await run_examples(url, tmp_path, "Speech")
    assert sum(int(line.split()[0]) for line in printed.splitlines()) == 22 * LETTER * 2
    assert [soundfile.info(tmp_path / f"hello.{kind}").format for kind in ("wav", "mp3")] == [
        "WAV",
        "MP3",
    ]
    whole.save_audio(tmp_path / "a.wav")
    samples, rate = soundfile.read(tmp_path / "a.wav")
    assert (samples.tolist(), rate) == (audio.to_numpy().tolist(), RATE)


async def test_transcription(tmp_path):
    samples = (tone(3) * 32767).astype("<i2")
    (path := tmp_path / "speech.wav").write_bytes(recording(samples))
    asked = {"max_output_tokens": 12, "language": "en", "ignore_eos": True}
    async with served("whisper", "tiny") as (_, url):
        async for client in both_clients(url):
            expected = (await client.generate(audio=path, text="Hint", **asked)).text.strip()
            plain = await client.transcribe(path, prompt="Hint", request_id="mine", **asked)
            assert (plain, plain.text, plain.segments) == (expected, expected, [])
            buffer = AudioBuffer(samples.tobytes(), 16_000)
            assert await client.transcribe(buffer, text="Hint", **asked) == expected != ""
            english = await client.generate(audio=path, task="translate", **asked)
            assert await client.transcribe(path, task="translate", **asked) == english.text.strip()

            timed = await client.transcribe(path, timestamps="word", **asked)
            chunks = (
                await client.generate(audio=path, timestamps=["segment", "word"], **asked)
            ).raw
            for kind in ("segments", "words"):
                found = [entry for chunk in chunks for entry in chunk["metadata"].get(kind, [])]
                times = [(part.start, part.end) for part in getattr(timed, kind)]
                assert times == [(entry["start"], entry["end"]) for entry in found] != []
            assert timed.duration == 3
            assert pickle.loads(pickle.dumps(timed)).words == timed.words
            assert not (await client.transcribe(path, timestamps="segment", **asked)).words
        await run_examples(url, tmp_path, "Transcription")


async def test_images_and_tensors(tmp_path):
    def pixels(png):
        return np.array(Image.open(io.BytesIO(png), formats=["PNG"]))

    async with served("tests.toys.painter:Painter", "tiny") as (_, url):
        async for client in both_clients(url):
            yellow = await client.generate_image("yellow", width=3, height=2)
            assert pixels(yellow).tolist() == [[[255, 255, 0]] * 3] * 2
            assert (
                pixels(await client.edit_image("cyan", yellow)).tolist() == [[[0, 255, 0]] * 3] * 2
            )
            reply = await client.generate(text="red", output_modalities=["image", "action"])
            np.testing.assert_array_equal(reply.tensors[0], pixels(reply.images[0]))
            with pytest.raises(RequestError, match="no image"):
                await client.generate_image("red", output_modalities="action")
        await run_examples(url, tmp_path, "Images")
    assert pixels((tmp_path / "boat.png").read_bytes())[0, 0].tolist() == [0, 128, 0]
    reply.save_image(tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes() == reply.images[0]
    with pytest.raises(ValueError, match="no audio"):
        reply.save_audio(tmp_path / "a.wav")


def test_every_example_is_run():
    here = {"Text", "Speech", "Transcription", "Images", "Asyncio", "Errors"}
    # The openpi tests have the engine that this one needs.
    assert EXAMPLES.keys() == here | {"Robots"}


def test_the_clients_have_the_same_methods():
    def methods(kind):
        found = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(f).parameters for name, f in found if name[0] != "_"}

    assert methods(MStarClient) == methods(AsyncMStarClient)


@pytest.mark.parametrize("promised", [0, 1000], ids=["closed", "broken"])
async def test_a_reply_that_stops_short_is_an_error(promised):
    line = {"modality": "text", "data": "SGk=", "metadata": {"note": "one\u2028line"}}
    body = json.dumps(line, ensure_ascii=False).encode() + b"\n"

    async def answer(reader, writer):
        await reader.readuntil(b"--\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\n")
        writer.write(b"content-length: %d\r\n\r\n%b" % (promised or len(body), body))
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        async for client in both_clients(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"):
            with pytest.raises(RequestError, match="before the reply was complete") as raised:
                await client.chat("Hi")
            assert raised.value.status == 502


def test_a_reply_that_the_model_cut_is_warned_of():
    cut = httpx.Response(200, headers={"x-finish-reason": "length"}, json={"text": "Hi"})
    with pytest.warns(UserWarning, match="was cut"):
        assert replies.speech(cut, "mp3", {}) == cut.content
    with pytest.warns(UserWarning, match="was cut"):
        assert replies.transcript(cut, {}) == "Hi"


def test_misuse_is_refused_before_anything_is_sent():
    with MStarClient() as client:
        pass
    # A closed client can send nothing.
    for call, reason in [
        (lambda: client.chat("Hi", images=("a.png", "b.png")), "image must be a path, bytes or"),
        (lambda: client.chat("Hi", seed={1}), "an option cannot be a set"),
        (lambda: client.tts("Hi", stream=True), "gives whole audio"),
        (lambda: client.generate_image("Hi", stream=True), "one whole image"),
        (lambda: client.transcribe(b"", response_format="srt"), "one whole Transcript"),
        (lambda: client.transcribe(b"", timestamps="letter"), "'segment' or 'word'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=reason):
            call()


def test_arrays_are_sent_as_pictures_and_videos_and_keep_their_type_on_the_way_back():
    pixels = np.arange(2 * 4 * 5 * 3, dtype=np.uint8).reshape(2, 4, 5, 3)
    *_, (_, (_, picture)), (_, (_, video)) = forms.form(images=pixels[0, :, ::-1], video=pixels)
    np.testing.assert_array_equal(Image.open(io.BytesIO(picture)), pixels[0, :, ::-1])
    np.testing.assert_array_equal(np.load(io.BytesIO(video)), pixels)
    for wrong in ({"images": pixels}, {"images": pixels[0] / 255}, {"video": pixels[..., :2]}):
        with pytest.raises(TypeError, match="must be uint8"):
            forms.form(**wrong)
    half = np.float16([[1.5, -2]])
    line = {"data": b64(half.tobytes()), "metadata": {"shape": [1, 2], "dtype": "float16"}}
    np.testing.assert_array_equal(to_event(line | {"modality": "tensor"}).array, half, strict=True)
