"""OpenAI's Realtime events: a call with a duplex model, or turn by turn with a recogniser."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import numpy as np

from mstar.api.fields import Json, parse_message
from mstar.api.hints import ignore_hints
from mstar.api.models import choose_adapter
from mstar.api.openai.messages import decode_base64
from mstar.api.realtime.duplex import Duplex
from mstar.api.realtime.events import Outbox, describe_error, new_id
from mstar.api.realtime.settings import ServerVad, Settings, is_duplex
from mstar.api.realtime.transcription import Transcriber
from mstar.api.realtime.turns import Edge, TurnDetector
from mstar.api.sockets import SocketWork
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.graph import Model

# Decoding a longer piece of sound on the event loop would make other calls' frames late.
_BRIEF_CHARACTERS = 1 << 18


def takes_realtime(model: Model) -> bool:
    return is_duplex(model) or "transcription" in model.tasks


class RealtimeSession:
    """A refused event gets an `error` event, and the session goes on.

    `opening` has the session's first settings. With it, the first event is `session.created`.
    """

    def __init__(
        self, engine: Engine, name: str, opening: Json | None = None, work: SocketWork | None = None
    ) -> None:
        self._engine, self._name = engine, name
        self._id, self._greets = new_id("sess"), opening is not None
        self._settings = Settings(engine.model, opening or {})
        self._outbox = Outbox(work or SocketWork())
        self._transcriber = Transcriber(engine, name, self._outbox)
        self._duplex = Duplex(engine, name, self._outbox)
        self._detector: TurnDetector | None = None
        self._heard_ms = 0.0
        # Of the turn that is being spoken, or else of the next.
        self._item_id = new_id("item")

    async def events(self, incoming: AsyncIterator[Json | str | bytes]) -> AsyncGenerator[Json]:
        """The server's events, until `incoming` has ended and the last reply is out."""
        reader, queue = asyncio.create_task(self._read(incoming)), self._outbox.queue
        try:
            while event := await queue.get():
                if isinstance(event, Exception):
                    raise event
                yield event
                queue.task_done()
        finally:
            for task in (reader, *self._outbox.tasks):
                task.cancel()
            self._duplex.abort()

    async def _read(self, incoming: AsyncIterator[Json | str | bytes]) -> None:
        outbox = self._outbox
        try:
            if self._greets:
                await self._describe("session.created")
            async for message in incoming:
                event: Json = {}
                try:
                    event = message if isinstance(message, dict) else parse_message(message)
                    await self._handle(event)
                except RequestError as error:
                    cause = event.get("event_id")
                    details = {"event_id": cause if isinstance(cause, str) else None}
                    await outbox.send("error", error=describe_error(error) | details)
                # A client that now goes quiet should not keep a large message in memory.
                del message, event
            await self._duplex.end_input()
            await asyncio.gather(*outbox.tasks)
        except Exception as error:
            await outbox.queue.put(error)
        else:
            await outbox.queue.put(None)

    async def _handle(self, event: Json) -> None:
        transcribes = self._settings.transcribes
        match event.get("type"):
            case "session.update":
                await self._update(self._settings.updated(event.get("session")))
            case "input_audio_buffer.append":
                if not isinstance(audio := event.get("audio"), str):
                    raise BadRequest("audio must be a base64 string")
                if len(audio) > _BRIEF_CHARACTERS:
                    samples = await asyncio.to_thread(self._decode, audio)
                else:
                    samples = self._decode(audio)
                if len(samples):
                    await self._append(samples)
            case "input_audio_buffer.commit":
                await self._commit()
            case "input_audio_buffer.clear" if transcribes:
                self._transcriber.keep_last(0)
                self._next_turn()
                await self._outbox.send("input_audio_buffer.cleared")
            case "response.create" if not transcribes:
                if event.get("response"):
                    raise BadRequest("a response has no settings of its own; use session.update")
                await self._duplex.create(self._settings)
            case "response.cancel" if not transcribes:
                await self._duplex.cancel(event.get("response_id"))
            case kind:
                session = "transcription" if transcribes else "duplex"
                raise BadRequest(f"a {session} session takes no events of type {kind!r:.80}")

    def _decode(self, audio: str) -> np.ndarray:
        data = decode_base64(audio, "audio")
        return self._settings.input_format.decode(data) if data else np.zeros(0, "<i2")

    async def _update(self, settings: Settings) -> None:
        choose_adapter(self._engine, self._name, settings.model_name)
        if self._duplex.is_listening and settings.describe() != self._settings.describe():
            raise BadRequest("the session cannot change while a call is open")
        if not settings.detection:
            self._detector = None
        if not settings.transcribes:
            self._transcriber.keep_last(0)
        ignored = settings.ignored_hints.keys() - self._settings.ignored_hints.keys()
        ignore_hints(self._engine, dict.fromkeys(ignored, True))
        self._settings = settings
        await self._describe("session.updated")

    async def _describe(self, kind: str) -> None:
        names = {"id": self._id, "object": "realtime.session"}
        ignored = sorted(self._settings.ignored_hints)
        notes = {"ignored": ignored} if ignored else {}
        await self._outbox.send(kind, session=self._settings.describe() | names, **notes)

    async def _append(self, samples: np.ndarray) -> None:
        settings = self._settings
        rate, rule = settings.input_format.sample_rate, settings.detection
        if rule and not self._detector:
            self._detector = await asyncio.to_thread(TurnDetector, round(self._heard_ms))
        if not settings.transcribes:
            await self._duplex.append(samples, settings)
        elif not rule:
            self._transcriber.check_room(samples)
        # A second at a time, so that a long recording's turns come as they are found.
        for start in range(0, len(samples), rate):
            piece = samples[start : start + rate]
            self._heard_ms += 1000 * len(piece) / rate
            if settings.transcribes:
                self._transcriber.add(rate, piece)
            if rule:
                await self._detect(rate, piece, rule)

    async def _detect(self, rate: int, samples: np.ndarray, rule: ServerVad) -> None:
        assert self._detector
        for edge in await asyncio.to_thread(self._detector.hear, rate, samples, rule):
            await self._report(edge)
        self._transcriber.forget_old_sound()

    async def _report(self, edge: Edge) -> None:
        item_id, since_ms = self._item_id, self._heard_ms - edge.at_ms
        kind, time = ("started", "audio_start_ms") if edge.starts else ("stopped", "audio_end_ms")
        fields: dict[str, Any] = {"item_id": item_id, time: edge.at_ms}
        await self._outbox.send(f"input_audio_buffer.speech_{kind}", **fields)
        if edge.starts:
            self._transcriber.keep_last(since_ms)
        else:
            self._item_id = new_id("item")
            if self._settings.transcribes:
                await self._transcriber.commit(item_id, self._settings, since_ms)

    async def _commit(self) -> None:
        if self._transcriber.is_empty if self._settings.transcribes else not self._duplex.in_call:
            raise BadRequest("the input audio buffer is empty")
        item_id = self._item_id
        self._next_turn()
        if self._settings.transcribes:
            await self._transcriber.commit(item_id, self._settings)
        else:
            await self._duplex.commit(item_id)

    def _next_turn(self) -> None:
        self._item_id = new_id("item")
        if self._detector:
            self._detector.restart(round(self._heard_ms))
