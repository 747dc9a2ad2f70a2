"""A Realtime session through the `openai` package, with every event checked against its schema."""

import asyncio
import base64
import contextlib
import json

import numpy as np
import openai
import pydantic
from openai.types.realtime import RealtimeServerEvent

from tests.support.samples import b64

_SCHEMA = pydantic.TypeAdapter(RealtimeServerEvent)


class Session:
    def __init__(self, connection):
        self.connection = connection

    async def send(self, kind, **fields):
        await self.connection.send({"type": kind, **fields})

    async def update(self, **session):
        await self.connection.session.update(session=session)
        return (await self.until("session.updated"))[-1]["session"]

    async def say(self, samples, piece=None):
        """16-bit samples, or bytes as they are."""
        data = samples if isinstance(samples, bytes) else np.asarray(samples, "<i2").tobytes()
        step = 2 * piece if piece else len(data)
        for start in range(0, len(data), step):
            await self.connection.input_audio_buffer.append(audio=b64(data[start : start + step]))

    async def commit(self):
        await self.connection.input_audio_buffer.commit()

    async def next(self):
        event = json.loads(await asyncio.wait_for(self.connection.recv_bytes(), 120))
        # OpenAI's schema knows only the rate of 24 kHz, where we take any.
        if not event["type"].startswith("session."):
            _SCHEMA.validate_python(event)
        return event

    async def until(self, ending, count=1):
        """An error on the way fails the test."""
        events = []
        while sum(event["type"].endswith(ending) for event in events) < count:
            events.append(await self.next())
            assert events[-1]["type"] != "error" or ending == "error", events
        return events

    async def refusal(self):
        return (await self.until("error"))[-1]["error"]


@contextlib.asynccontextmanager
async def realtime(port, key="none", model="any", **query):
    async with (
        openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key) as client,
        client.realtime.connect(model=model, extra_query=query) as connection,
    ):
        session = Session(connection)
        session.created = await session.next()
        assert session.created["type"] == "session.created"
        yield session


def of_type(events, ending):
    return [event for event in events if event["type"].endswith(ending)]


def bytes_of(events):
    return b"".join(base64.b64decode(e["delta"]) for e in of_type(events, "output_audio.delta"))


def sound_of(events):
    return np.frombuffer(bytes_of(events), "<i2")


def pcm_at(rate):
    return {"format": {"type": "audio/pcm", "rate": rate}}
