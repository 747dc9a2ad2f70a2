"""Text to speech."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from mstar.api.fields import Json
from mstar.api.hints import offer_hint
from mstar.api.models import choose_adapter
from mstar.api.openai.completion import require_task, token_counts
from mstar.api.options import parse_request
from mstar.engine import Engine
from mstar.errors import BadRequest, SpeechTruncated
from mstar.media.sound.writer import MEDIA_TYPES, AudioFormat, AudioWriter
from mstar.protocol import GenerateRequest, Message, Usage
from mstar.telemetry.scope import current_request_id


class VoiceId(Struct):
    id: str


def voice_name(voice: str | VoiceId) -> str:
    return voice if isinstance(voice, str) else voice.id


class SpeechBody(Struct, kw_only=True):
    model: str = ""
    input: str
    voice: str | VoiceId | None = None
    instructions: str = ""
    response_format: AudioFormat = "mp3"
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1.0
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool = True


def list_voices(engine: Engine) -> Json:
    require_task(engine, "speech")
    return {"voices": list(engine.model.voices.names), "default": engine.model.voices.default}


class Speech:
    """One request, checked and ready. Await `whole`, or iterate over `audio` or `events`.

    `data` is the body of OpenAI's speech route, with the model's options as further fields.
    `finish_reason`, `truncated` and `usage` are set when the last of the audio has been read.
    """

    def __init__(self, engine: Engine, name: str, data: Any) -> None:
        require_task(engine, "speech")
        option_names = engine.model.options_type.__struct_fields__
        body, options = parse_request(engine.model, data, SpeechBody)
        if not body.input.strip():
            raise BadRequest("input is empty")
        if body.stream_format == "sse" and not body.stream:
            raise BadRequest("stream_format 'sse' cannot go with 'stream': false")
        if body.voice:
            options["voice"] = voice_name(body.voice)
        offer_hint(engine, "instructions", options, "instructions", body.instructions)
        self._stretch = body.speed
        if "speed" in option_names and body.speed != 1:
            options["speed"], self._stretch = body.speed, 1.0
        self.stream, self.stream_format = body.stream, body.stream_format
        self.response_format = body.response_format
        self.media_type = MEDIA_TYPES[body.response_format]
        self.request_id = f"speech-{current_request_id()}"
        self.finish_reason, self.truncated = "", False
        self.usage = Usage()
        self._engine = engine
        self._request = GenerateRequest(
            messages=[Message("user", [body.input])],
            output_modalities=["audio"],
            options=options,
            adapter=choose_adapter(engine, name, body.model),
        )

    async def whole(self) -> bytes:
        """A file whose header states its length."""
        return b"".join([part async for part in self._parts(streamed=False)])

    async def audio(self) -> AsyncGenerator[bytes]:
        """The parts of one open-ended file, as they are made. Closing it aborts the request.

        A file cannot say that its speech was cut, so that raises after the last part.
        """
        async with contextlib.aclosing(self._parts(streamed=True)) as parts:
            async for part in parts:
                yield part
        if self.truncated:
            raise SpeechTruncated

    async def events(self) -> AsyncGenerator[Json]:
        """`audio` in an event is bytes, for the JSON encoder to write as base64."""
        async with contextlib.aclosing(self._parts(streamed=True)) as parts:
            async for part in parts:
                yield {"type": "speech.audio.delta", "audio": part}
        usage = token_counts(self.usage)
        yield {"type": "speech.audio.done", "usage": usage, "finish_reason": self.finish_reason}

    async def _parts(self, streamed: bool) -> AsyncGenerator[bytes]:
        kind, rate = self.response_format, self._engine.model.sample_rate
        encoder = SpeechEncoder(kind, rate, self._stretch, streamed)
        async with contextlib.aclosing(self._engine.generate(self._request)) as chunks:
            async for chunk in chunks:
                if part := await encoder.write(chunk.data):
                    yield part
                if chunk.usage and chunk.finish_reason:
                    self.finish_reason, self.usage = chunk.finish_reason, chunk.usage
                    self.truncated = "truncated" in chunk.metadata
        if part := await encoder.finish():
            yield part


class SpeechEncoder:
    """An `AudioWriter` that keeps compression and time-stretching off the event loop."""

    def __init__(self, kind: AudioFormat, sample_rate: int, speed: float, streamed: bool) -> None:
        self._open = functools.cache(lambda: AudioWriter(kind, sample_rate, speed, streamed))
        # Plain samples take less time to pass on than a thread takes to wake.
        self._is_plain = kind in ("wav", "pcm") and speed == 1

    async def write(self, pcm: bytes) -> bytes:
        return await self._run(lambda: self._open().write(pcm)) if pcm else b""

    async def finish(self) -> bytes:
        return await self._run(lambda: self._open().finish())

    async def _run(self, work: Callable[[], bytes]) -> bytes:
        return work() if self._is_plain else await asyncio.to_thread(work)
