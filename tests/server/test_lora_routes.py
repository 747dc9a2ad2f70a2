"""The routes for media pass the adapter on. The models here have no layers for one to change."""

import contextlib

import numpy as np
import pytest
from openpi_client import msgpack_numpy
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from mstar import AsyncMStarClient
from mstar.errors import RequestError
from tests.server.test_openpi import DROID
from tests.support.engines import engine_for, pretend_adapters
from tests.support.http import client_of
from tests.support.realtime import realtime
from tests.support.samples import circle, encoded, recording, tone

SOUND, PICTURE = recording(tone(0.2)), encoded(circle())


@contextlib.asynccontextmanager
async def serving(model, monkeypatch):
    async with engine_for(model, "tiny") as engine, client_of(engine) as http:
        yield http, pretend_adapters(engine, monkeypatch, "a", "b")


async def test_speech_transcription_images_and_realtime(monkeypatch):
    async with (
        serving("tests.toys.studio:Studio", monkeypatch) as (http, used),
        AsyncMStarClient(str(http.base_url)) as sdk,
    ):

        async def post(route, **content):
            if not (reply := await http.post(route, **content)).is_success:
                raise RequestError(reply.json()["error"]["code"], reply.status_code)

        spoken = {"messages": [{"role": "user", "content": "Hi"}], "modalities": ["text", "audio"]}
        for ask in (
            lambda model: sdk.tts("Hi", model=model),
            lambda model: sdk.transcribe(SOUND, model=model),
            lambda model: sdk.generate_image("Hi", model=model),
            lambda model: post("/v1/chat/completions", json=spoken | {"model": model}),
            lambda model: post("/v1/images/generations", json={"prompt": "Hi", "model": model}),
            lambda model: post(
                "/v1/images/edits", data={"prompt": "Hi", "model": model}, files={"image": PICTURE}
            ),
        ):
            used.clear()
            await ask("a")
            await ask("test")
            with pytest.raises(RequestError) as refusal:
                await ask("c")
            assert (used, refusal.value.status) == (["a", None], 404)

        used.clear()
        async with realtime(http.base_url.port, "none", model="a") as call:
            for model in (None, "b", "test"):
                await call.update(audio={"input": {"transcription": {"model": model}}})
                await call.say(np.zeros(800))
                await call.commit()
                await call.until("completed")
            await call.send(
                "session.update", session={"audio": {"input": {"transcription": {"model": "c"}}}}
            )
            assert (await call.refusal())["code"] == "model_not_found"
        assert used == ["a", "b", None]
        with pytest.raises(InvalidStatus, match="404"):
            await connect(f"ws://127.0.0.1:{http.base_url.port}/v1/realtime?model=c")


async def test_live_calls(monkeypatch):
    async with (
        serving("tests.toys.studio:Mirror", monkeypatch) as (http, used),
        AsyncMStarClient(str(http.base_url)) as sdk,
    ):
        async with sdk.call(model="b") as call:
            await call.append(SOUND)
            await call.end_input()
            assert [event async for event in call]
        async with realtime(http.base_url.port, "none", model="a") as call:
            assert call.created["session"]["model"] == "a"
            await call.say(np.zeros(4800))
            await call.commit()
            await call.until("response.done")
    assert used == ["b", "a"]


async def test_a_robot(monkeypatch):
    async with serving("pi05", monkeypatch) as (http, used):
        address = f"ws://127.0.0.1:{http.base_url.port}/?model="
        async with connect(address + "a") as socket:
            assert msgpack_numpy.unpackb(await socket.recv())["model"] == "a"
            for entry in ({}, {"model": "b"}, {"model": "test"}, {"model": "c"}):
                await socket.send(msgpack_numpy.packb(DROID | entry))
                reply = await socket.recv()
        assert (used, reply[:18]) == (["a", "b", None], "404: unknown model")
        with pytest.raises(InvalidStatus, match="404"):
            await connect(address + "c")
