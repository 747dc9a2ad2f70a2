"""OpenAI's Realtime events: a call with a duplex model, or turn by turn with a recogniser."""

import asyncio
import base64
import contextlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import numpy as np
import soxr

from mstar.engine import Engine, LiveCall
from mstar.errors import Aborted, BadRequest, RequestError
from mstar.graph import Model
from mstar.media.raw import sound_file
from mstar.protocol import Chunk, GenerateRequest, Media, Message, Usage
from mstar.tasks.completion import Json
from mstar.tasks.messages import decode_base64
from mstar.tasks.realtime_settings import Settings

# A recogniser's turn is held until it is committed: about 20 minutes at 24 kHz.
_MAX_TURN_BYTES = 64 * 2**20
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


def is_duplex(model: Model) -> bool:
    return (
        bool(model.client_streams)
        and "audio" in model.input_modalities
        and bool({"audio", "text"} & set(model.output_modalities))
    )


def takes_realtime(model: Model) -> bool:
    return is_duplex(model) or "transcription" in model.tasks


class RealtimeSession:
    """A refused event gets an `error` event, and the session goes on."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._settings = Settings(engine.model)
        # Bounded, so that a slow reader holds up the session rather than fills memory.
        self._outbox: asyncio.Queue[Json | BaseException | None] = asyncio.Queue(16)
        self._turn = bytearray()
        self._listening: LiveCall | None = None
        self._answering: LiveCall | None = None
        self._reply: asyncio.Task[None] | None = None

    async def events(self, incoming: AsyncIterator[Json]) -> AsyncGenerator[Json]:
        """The server's events, until `incoming` has ended and the last reply is out."""
        reader = asyncio.create_task(self._read(incoming))
        try:
            while event := await self._outbox.get():
                if isinstance(event, BaseException):
                    raise event
                yield event
        finally:
            for task in filter(None, (reader, self._reply)):
                task.cancel()
            if self._answering:
                self._answering.abort()

    async def _read(self, incoming: AsyncIterator[Json]) -> None:
        try:
            async for event in incoming:
                try:
                    await self._handle(event)
                except RequestError as error:
                    details = _describe(error) | {"event_id": event.get("event_id")}
                    await self._send("error", error=details)
            if self._listening:
                await self._listening.end_input()
            await self._last_reply()
        except Exception as error:
            await self._outbox.put(error)
        else:
            await self._outbox.put(None)

    async def _handle(self, event: Json) -> None:
        match event.get("type"):
            case "session.update":
                if self._listening:
                    raise BadRequest("the session cannot change while a call is open")
                self._settings = self._settings.updated(event.get("session"))
                await self._send("session.updated", session=event["session"])
            case "input_audio_buffer.append":
                await self._append(decode_base64(str(event.get("audio")), "audio"))
            case "input_audio_buffer.commit":
                await self._commit()
            case "input_audio_buffer.clear" if self._settings.transcribes:
                self._turn.clear()
                await self._send("input_audio_buffer.cleared")
            case "response.cancel" if not self._settings.transcribes:
                if not self._answering:
                    raise BadRequest("there is no response to cancel")
                self._answering.abort()
                await self._last_reply()
            case kind:
                raise BadRequest(f"events of type {kind!r} are not supported")

    async def _append(self, pcm: bytes) -> None:
        if len(pcm) % 2:
            raise BadRequest("the audio must be whole 16-bit samples")
        if self._settings.transcribes:
            if len(self._turn) + len(pcm) > _MAX_TURN_BYTES:
                raise BadRequest(f"a turn may hold {_MAX_TURN_BYTES >> 20} MiB; commit it sooner")
            self._turn += pcm
        elif pcm:
            if self._listening is None:
                await self._last_reply()
                call = await self._engine.open_call(self._request())
                self._listening = self._answering = call
                self._reply = asyncio.create_task(self._respond(call))
            # Bad input ends the call, whose response then gives the reason.
            with contextlib.suppress(RequestError):
                await self._listening.append(self._recording(pcm))

    async def _commit(self) -> None:
        call, pcm, item = self._listening, bytes(self._turn), _new_id("item")
        if not (call or pcm):
            raise BadRequest("the input audio buffer is empty")
        self._listening = None
        self._turn.clear()
        await self._send("input_audio_buffer.committed", item_id=item, previous_item_id=None)
        if call:
            await call.end_input()
        else:
            await self._last_reply()
            self._reply = asyncio.create_task(self._transcribe(self._recording(pcm), item))

    async def _transcribe(self, recording: Media, item: str) -> None:
        place, text = {"item_id": item, "content_index": 0}, ""
        try:
            reply = self._engine.generate(self._request(recording))
            async with contextlib.aclosing(reply) as chunks:
                async for chunk in chunks:
                    if delta := chunk.text if text else chunk.text.lstrip():
                        text += delta
                        await self._send(f"{_TRANSCRIPTION}.delta", **place, delta=delta)
                    if chunk.usage:
                        usage = {"type": "tokens", **_counts(chunk.usage)}
                        done = f"{_TRANSCRIPTION}.completed"
                        await self._send(done, **place, transcript=text, usage=usage)
        except RequestError as error:
            await self._send(f"{_TRANSCRIPTION}.failed", **place, error=_describe(error))

    async def _respond(self, call: LiveCall) -> None:
        speaks = "audio" in self._settings.modalities
        response: Json = {
            "id": _new_id("resp"),
            "object": "realtime.response",
            "output": [],
            "output_modalities": ["audio" if speaks else "text"],
            "max_output_tokens": self._settings.options.get("max_output_tokens", "inf"),
        }
        await self._send("response.created", response=response | {"status": "in_progress"})
        try:
            last = await self._relay(call, response["id"], speaks)
            outcome: Json = {"status": "completed", "usage": last.usage and _counts(last.usage)}
            if last.finish_reason == "length":
                details = {"type": "incomplete", "reason": "max_output_tokens"}
                outcome |= {"status": "incomplete", "status_details": details}
        except Aborted:
            outcome = {"status": "cancelled"}
        except RequestError as error:
            await self._send("error", error=_describe(error))
            outcome = {"status": "failed"}
        self._listening = self._answering = None
        await self._send("response.done", response=response | outcome)

    async def _relay(self, call: LiveCall, response_id: str, speaks: bool) -> Chunk:
        place = {"response_id": response_id, "item_id": _new_id("item")}
        where = place | {"output_index": 0, "content_index": 0}
        words = "response.output_audio_transcript" if speaks else "response.output_text"
        speaker, text = _Speaker(self._settings.output_rate), ""
        async with contextlib.aclosing(call.chunks()) as chunks:
            async for chunk in chunks:
                if chunk.text:
                    text += chunk.text
                    await self._send(f"{words}.delta", **where, delta=chunk.text)
                if sound := speaker.hear(chunk):
                    await self._send("response.output_audio.delta", **where, delta=sound)
        if speaks:
            await self._send("response.output_audio.done", **where)
        if text:
            await self._send(f"{words}.done", **where, **{"transcript" if speaks else "text": text})
        return chunk

    async def _last_reply(self) -> None:
        if self._reply:
            await self._reply

    def _request(self, *parts: Media) -> GenerateRequest:
        settings = self._settings
        return GenerateRequest(
            messages=[Message("user", [*parts, *filter(None, [settings.prompt])])],
            output_modalities=settings.modalities,
            options=settings.options,
        )

    def _recording(self, pcm: bytes) -> Media:
        return Media("audio", sound_file(np.frombuffer(pcm, "<i2"), self._settings.input_rate))

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._outbox.put({"type": kind, "event_id": _new_id("event"), **fields})


class _Speaker:
    """Brings a reply's audio to the session's rate, with no seams between chunks."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._resampler: Any = None

    def hear(self, chunk: Chunk) -> str:
        """Base64 PCM. The reply's last chunk also gives what the resampler still holds."""
        pcm = chunk.data if chunk.modality == "audio" else b""
        if pcm and not self._resampler and (rate := chunk.metadata["sample_rate"]) != self._rate:
            self._resampler = soxr.ResampleStream(rate, self._rate, 1, "int16")
        if self._resampler:
            samples, last = np.frombuffer(pcm, "<i2"), chunk.finish_reason is not None
            pcm = self._resampler.resample_chunk(samples, last).tobytes()
        return base64.b64encode(pcm).decode()


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def _counts(usage: Usage) -> dict[str, int]:
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _describe(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"type": kind, "code": str(error.status), "message": str(error)}
