"""The recogniser's side of a Realtime session: each turn is a request of its own."""

import asyncio
import contextlib
from collections import deque

import numpy as np
import soxr

from mstar.api.openai.transcription import Transcription
from mstar.api.realtime.events import Outbox, describe_error, message_item
from mstar.api.realtime.settings import Settings
from mstar.api.realtime.turns import LONGEST_TURN_MS
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.media.raw import sound_file
from mstar.protocol import Media

# About 20 minutes at 24 kHz.
MAX_TURN_BYTES = 64 * 2**20
# With more turns waiting for the model, the client's events wait too.
_MAX_WAITING_TURNS = 4
_EVENT = "conversation.item.input_audio_transcription"


class Transcriber:
    """Holds the sound that is not committed yet. Turns are transcribed in order."""

    def __init__(self, engine: Engine, name: str, outbox: Outbox) -> None:
        self._engine = engine
        self._name = name
        self._outbox = outbox
        self._pcm = bytearray()
        self._rate = 1
        self._turns: deque[asyncio.Task[None]] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._pcm

    def check_room(self, samples: np.ndarray) -> None:
        if len(self._pcm) + samples.nbytes > MAX_TURN_BYTES:
            raise BadRequest(f"a turn may hold {MAX_TURN_BYTES >> 20} MiB; commit it sooner")

    def add(self, sample_rate: int, samples: np.ndarray) -> None:
        if self._pcm and sample_rate != self._rate:
            held = soxr.resample(np.frombuffer(self._pcm, "<i2"), self._rate, sample_rate)
            self._pcm = bytearray(held.tobytes())
        self._rate = sample_rate
        self._pcm += samples.tobytes()

    def keep_last(self, ms: float) -> None:
        del self._pcm[: self._offset(ms)]

    def forget_old_sound(self) -> None:
        """What no detected turn can reach back to. The detector runs a little behind."""
        self.keep_last(LONGEST_TURN_MS + 1000)

    async def commit(self, item_id: str, settings: Settings, but_last_ms: float = 0) -> None:
        end, outbox = self._offset(but_last_ms), self._outbox
        pcm = bytes(self._pcm[:end])
        del self._pcm[:end]
        place = {"previous_item_id": outbox.follow(item_id)}
        await outbox.send("input_audio_buffer.committed", item_id=item_id, **place)
        # Dynamo's frontend requires both fields, though neither has a value yet.
        content = [{"type": "input_audio", "audio": "", "transcript": ""}]
        item = message_item(item_id, "user", "completed", content)
        for stage in ("added", "done"):
            await outbox.send(f"conversation.item.{stage}", item=item, **place)
        if len(self._turns) == _MAX_WAITING_TURNS:
            await self._turns.popleft()
        before = self._turns[-1] if self._turns else None
        try:
            outbox.work.admit()
        except RequestError as error:
            await self._fail(item_id, error)
        else:
            turn = self._transcribe(item_id, pcm, self._rate, settings, before)
            self._turns.append(outbox.start(turn))

    def _offset(self, ms_from_end: float) -> int:
        return max(0, len(self._pcm) - 2 * round(max(0, ms_from_end) * self._rate / 1000))

    async def _transcribe(
        self,
        item_id: str,
        pcm: bytes,
        sample_rate: int,
        settings: Settings,
        before: asyncio.Task[None] | None,
    ) -> None:
        file = await asyncio.to_thread(sound_file, np.frombuffer(pcm, "<i2"), sample_rate)
        if before:
            await before
        place = {"item_id": item_id, "content_index": 0}
        try:
            task = Transcription(
                self._engine, self._name, Media("audio", file), settings.transcription_fields()
            )
            async with contextlib.aclosing(task.events()) as events:
                async for event in events:
                    found = {k: v for k, v in event.items() if k in ("delta", "logprobs", "usage")}
                    if "delta" in event:
                        await self._outbox.send(f"{_EVENT}.delta", **place, **found)
                    else:
                        done, text = f"{_EVENT}.completed", event["text"]
                        await self._outbox.send(done, **place, transcript=text, **found)
        except RequestError as error:
            await self._fail(item_id, error)

    async def _fail(self, item_id: str, error: RequestError) -> None:
        place = {"item_id": item_id, "content_index": 0}
        await self._outbox.send(f"{_EVENT}.failed", **place, error=describe_error(error))
