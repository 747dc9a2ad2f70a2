import asyncio
import base64
import contextlib
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from mstar import AsyncMStarClient, MStarClient
from mstar.client import AudioChunk, GenerateResult, TextChunk
from mstar.errors import RequestError
from mstar.protocol import Media
from tests.conftest import ROOT
from tests.support.engines import engine_for, reply_to, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import circle, encoded, recording, tone
from tests.test_docs import example


@contextlib.asynccontextmanager
async def served(model, weights, **options):
    async with engine_for(model, weights) as engine, client_of(engine, **options) as http:
        yield engine, str(http.base_url)
        await wait_until_idle(engine)


async def test_text_and_pictures_through_both_clients(tmp_path, monkeypatch):
    monkeypatch.setenv("MSTAR_API_KEY", "secret")
    (path := tmp_path / "a.png").write_bytes(picture := encoded(circle(size=(60, 60))))
    asked = {"max_output_tokens": 8, "seed": None}

    def use_sync_client(url):
        with MStarClient(url) as client:
            assert client.health()
            forms = (path, str(path), picture, ("b.png", picture), [picture])
            [text] = {client.chat("What?", images=images, **asked).text for images in forms}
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
            with pytest.raises(RequestError, match="did you mean 'top_k'"):
                await client.chat("Hi", topk=1)
            events = client.stream(text="Hi", ignore_eos=True, request_id="doomed")
            await anext(events)
            engine.abort("doomed")
            with pytest.raises(RequestError, match="aborted"):
                _ = [event async for event in events]

        code = example("sdk.md", "python").replace("http://localhost:8000", url)
        command = [sys.executable, "-c", f"{code}\nimport sys; assert 'torch' not in sys.modules"]
        await asyncio.to_thread(subprocess.run, command, check=True, cwd=ROOT)
    assert not MStarClient(url).health()


async def test_audio_out(tiny_llama, tmp_path):
    asked = {
        "text": "Hi",
        "max_output_tokens": 10,
        "ignore_eos": True,
        "output_modalities": ["text", "audio"],
    }
    async with (
        served("tests.toys.relay:Relay", tiny_llama[0]) as (_, url),
        AsyncMStarClient(url) as client,
    ):
        reply = await client.generate(**asked)
        pcm = [event.pcm async for event in client.stream(**asked) if isinstance(event, AudioChunk)]
    assert (len(reply.audio), reply.audio.pcm) == (10, b"".join(pcm))
    reply.save_audio(tmp_path / "a.wav")
    samples, rate = soundfile.read(tmp_path / "a.wav")
    assert (samples.tolist(), rate) == (reply.audio.to_numpy().tolist(), 8000)


async def test_transcribe():
    sound, asked = recording(tone()), {"max_output_tokens": 5, "language": "en"}
    async with served("whisper", "tiny") as (engine, url), AsyncMStarClient(url) as client:
        expected = (await reply_to(engine, Media("audio", sound), **asked)).text.strip()
        assert await client.transcribe(sound, **asked) == expected != ""
        assert await asyncio.to_thread(MStarClient(url).transcribe, sound, **asked) == expected


def test_images_and_tensors_are_decoded(tmp_path):
    def line(modality, data, **metadata):
        return {"modality": modality, "data": base64.b64encode(data), "metadata": metadata}

    array = np.arange(6, dtype="<f4").reshape(2, 3)
    last = line("text", b"", finish_reason="stop", usage={})
    result = GenerateResult(
        [line("image", b"png"), line("action", array.tobytes(), shape=[2, 3]), last]
    )
    result.save_image(tmp_path / "a.png")
    assert ((tmp_path / "a.png").read_bytes(), result.tensors[0].tolist()) == (
        b"png",
        array.tolist(),
    )
    with pytest.raises(ValueError, match="no audio"):
        result.save_audio(tmp_path / "a.wav")
