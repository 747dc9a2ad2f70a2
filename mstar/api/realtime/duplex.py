"""The duplex model's side of a Realtime session: each live call is one response."""

import asyncio
import base64
import contextlib

import numpy as np

from mstar.api.fields import Json
from mstar.api.models import choose_adapter
from mstar.api.openai.completion import token_counts
from mstar.api.realtime.events import Outbox, describe_error, message_item, new_id
from mstar.api.realtime.settings import Settings
from mstar.engine import Engine, LiveCall
from mstar.errors import Aborted, BadRequest, RequestError
from mstar.media.sound.live import Resampler, pcm_file
from mstar.protocol import Chunk, GenerateRequest, Media, Message


class Duplex:
    """Only the client's own word starts another call: sound that was on its way revives none."""

    def __init__(self, engine: Engine, name: str, outbox: Outbox) -> None:
        self._engine = engine
        self._name = name
        self._outbox = outbox
        self._response: _Response | None = None
        self._responding: asyncio.Task[None] | None = None
        # As the client sees it: from the first append to a commit or a cancel.
        self.in_call = False
        self._reported_end = self._just_committed = False

    @property
    def is_listening(self) -> bool:
        return self._response is not None and self._response.call.takes_input

    async def append(self, samples: np.ndarray, settings: Settings) -> None:
        if not self.in_call:
            await self._open(settings)
        if self._response and self.is_listening:
            sound = Media("audio", pcm_file(samples.tobytes(), settings.input_format.sample_rate))
            # Bad input ends the call, whose response then gives the reason.
            with contextlib.suppress(RequestError):
                await self._response.call.append(sound)
        elif not self._reported_end:
            self._reported_end = True
            await self._last_response()
            raise BadRequest("the call has ended, so sound is dropped until a response.create")

    async def create(self, settings: Settings) -> None:
        """Clients of turn-based models ask after each commit, when ours has already answered."""
        was_answered, self._just_committed = self._just_committed, False
        if not (was_answered or self.is_listening):
            await self._open(settings)

    async def commit(self, item_id: str) -> None:
        self.in_call, self._just_committed = False, True
        place = {"item_id": item_id, "previous_item_id": self._outbox.follow(item_id)}
        await self._outbox.send("input_audio_buffer.committed", **place)
        await self.end_input()

    async def end_input(self) -> None:
        if self._response:
            await self._response.call.end_input()

    async def cancel(self, response_id: object) -> None:
        response = self._response
        if not response or response.is_over or response_id not in (None, response.id):
            raise BadRequest("there is no such response to cancel")
        self.in_call = self._just_committed = False
        response.cancel()
        await self._last_response()

    def abort(self) -> None:
        if self._response:
            self._response.cancel()

    async def _last_response(self) -> None:
        if self._responding:
            await self._responding

    async def _open(self, settings: Settings) -> None:
        await self._last_response()
        # A refusal says all there is to say of this call's end.
        self.in_call, self._reported_end, self._just_committed = True, True, False
        self._outbox.work.admit()
        request = GenerateRequest(
            messages=[Message("user", [settings.prompt] if settings.prompt else [])],
            output_modalities=settings.modalities,
            options=settings.options,
            adapter=choose_adapter(self._engine, self._name, settings.model_name),
        )
        self._response = _Response(await self._engine.open_call(request), settings, self._outbox)
        self._responding, self._reported_end = self._outbox.start(self._response.run()), False


class _Response:
    """One item with one part, which is speech and its transcript, or else text."""

    def __init__(self, call: LiveCall, settings: Settings, outbox: Outbox) -> None:
        self.call, self.id, self.is_over = call, new_id("resp"), False
        self._settings = settings
        self._outbox = outbox
        self._item_id = new_id("item")
        self._previous_id = outbox.follow(self._item_id)
        self._speaks = "audio" in settings.modalities
        self._words = "output_audio_transcript" if self._speaks else "output_text"
        self._resampler = Resampler(settings.output_format.sample_rate)
        self._text: list[str] = []
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True
        self.call.abort()

    async def run(self) -> None:
        kind, key = ("audio", "transcript") if self._speaks else ("text", "text")
        response: Json = {
            "id": self.id,
            "object": "realtime.response",
            "status": "in_progress",
            "output": [],
            "output_modalities": [kind],
            "max_output_tokens": self._settings.options.get("max_output_tokens", "inf"),
        }
        await self._outbox.send("response.created", response=response)
        await self._send_item("added", "in_progress", [])
        await self._send("content_part.added", part={"type": kind, key: ""})
        outcome = await self._outcome()
        self.is_over, words = True, {key: "".join(self._text)}
        if self._speaks:
            await self._send("output_audio.done")
        if "text" in self._settings.modalities:
            await self._send(f"{self._words}.done", **words)
        await self._send("content_part.done", part={"type": kind, **words})
        status = "completed" if outcome["status"] == "completed" else "incomplete"
        item = await self._send_item("done", status, [{"type": f"output_{kind}", **words}])
        await self._outbox.send("response.done", response=response | outcome | {"output": [item]})

    async def _outcome(self) -> Json:
        try:
            last = await self._relay()
        except Aborted:
            return _status("cancelled", reason="client_cancelled")
        except RequestError as error:
            await self._outbox.send("error", error=describe_error(error))
            return _status("failed", error=describe_error(error))
        assert last.usage
        usage = token_counts(last.usage)
        if last.finish_reason == "length":
            return _status("incomplete", reason="max_output_tokens") | {"usage": usage}
        return {"status": "completed", "usage": usage}

    async def _relay(self) -> Chunk:
        async with contextlib.aclosing(self.call.chunks()) as chunks:
            async for chunk in chunks:
                if self._is_cancelled:
                    raise Aborted
                if chunk.text:
                    self._text.append(chunk.text)
                    await self._send(f"{self._words}.delta", delta=chunk.text)
                elif chunk.modality == "audio" and chunk.data:
                    samples = np.frombuffer(chunk.data, "<i2").astype(np.float32)
                    await self._speak(self._resampler.add(chunk.metadata["sample_rate"], samples))
        await self._speak(self._resampler.finish())
        return chunk

    async def _speak(self, samples: np.ndarray) -> None:
        if len(samples):
            pcm = samples.round().clip(-32768, 32767).astype("<i2")
            data = self._settings.output_format.encode(pcm)
            await self._send("output_audio.delta", delta=base64.b64encode(data).decode())

    async def _send(self, kind: str, **fields: object) -> None:
        place = {"response_id": self.id, "item_id": self._item_id}
        await self._outbox.send(
            f"response.{kind}", **place, output_index=0, content_index=0, **fields
        )

    async def _send_item(self, stage: str, status: str, content: list[Json]) -> Json:
        item, send = message_item(self._item_id, "assistant", status, content), self._outbox.send
        await send(f"response.output_item.{stage}", response_id=self.id, output_index=0, item=item)
        await send(f"conversation.item.{stage}", previous_item_id=self._previous_id, item=item)
        return item


def _status(status: str, **details: object) -> Json:
    return {"status": status, "status_details": {"type": status, **details}}
