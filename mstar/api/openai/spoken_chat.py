"""Chat completions whose reply is spoken as well as written."""

import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import Any, Literal

from msgspec import Struct, field

from mstar.api.fields import Json, given_fields
from mstar.api.foreign_fields import function_tool
from mstar.api.hints import ignore_hints
from mstar.api.openai.chat import ChatBody, ChatCompletion
from mstar.api.openai.speech import SpeechEncoder, VoiceId, voice_name
from mstar.api.options import set_option
from mstar.config.strict import convert, describe_unknown
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.graph.options import Tool
from mstar.media.sound.writer import AudioFormat
from mstar.protocol import Chunk

# Pieces of this many bytes have whole samples and no base64 padding, so a client may join them
# before it decodes them, as the `openai` package does.
_UNIT = 6


class _Sound(Struct):
    voice: str | VoiceId | None = None
    format: Literal["wav", "aac", "mp3", "flac", "opus", "pcm16"] = "wav"


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class SpokenBody(ChatBody, kw_only=True):
    audio: _Sound = field(default_factory=_Sound)


def chat_completion(engine: Engine, name: str, data: Any) -> ChatCompletion:
    """The kind that the body's `modalities` ask for."""
    fields = given_fields(data)
    verbosity, modalities = fields.pop("verbosity", "medium"), fields.get("modalities")
    if isinstance(choice := fields.get("tool_choice"), dict) and "allowed_tools" in choice:
        fields |= _only_allowed_tools(fields.get("tools", []), choice["allowed_tools"])
    speaks = isinstance(modalities, list) and "audio" in modalities
    completion = (SpokenChat if speaks else ChatCompletion)(engine, name, fields)
    ignore_hints(engine, {"verbosity": verbosity != "medium"})
    return completion


def _only_allowed_tools(tools: Any, choice: Any) -> Json:
    """The model is shown no others."""
    allowed = convert(choice, _AllowedTools, BadRequest, "tool_choice.allowed_tools")
    wanted = {tool.function.name for tool in allowed.tools}
    given = [function_tool(tool) for tool in tools] if isinstance(tools, list) else tools
    names = [tool.function.name for tool in convert(given, list[Tool], BadRequest, "tools")]
    if missing := wanted.difference(names):
        raise BadRequest(f"tool_choice: {describe_unknown('tool', min(missing), names)}")
    kept = [tool for tool, name in zip(given, names, strict=True) if name in wanted]
    return {"tools": kept, "tool_choice": allowed.mode}


class SpokenChat(ChatCompletion):
    """Its chunks are all text. The bytes of the sound file ride in their metadata, as "sound"."""

    body_type = SpokenBody
    # False leaves the model's own samples, for a frontend that wraps each piece itself.
    encodes = True

    def _choose_outputs(self, engine: Engine, body: SpokenBody, options: Json) -> list[str]:
        if not {"text", "audio"} <= set(engine.model.output_modalities):
            raise BadRequest("this model answers in text only; 'modalities' must be [\"text\"]")
        if voice := body.audio.voice:
            set_option(options, "voice", voice_name(voice), "audio.voice")
        self.format: AudioFormat = "pcm" if body.audio.format == "pcm16" else body.audio.format
        return ["text", "audio"]

    async def _chunks(self, streamed: bool) -> AsyncGenerator[tuple[int, Chunk]]:
        rate = self._engine.model.sample_rate
        encoders = defaultdict[int, SpeechEncoder](
            lambda: SpeechEncoder(self.format, rate, 1.0, streamed)
        )
        unsent = defaultdict[int, bytes](bytes)
        async with contextlib.aclosing(super()._chunks(streamed)) as chunks:
            async for index, chunk in chunks:
                sound = unsent[index]
                if chunk.modality == "audio":
                    sound += await encoders[index].write(chunk.data) if self.encodes else chunk.data
                    chunk.modality, chunk.data = "text", b""
                if chunk.finish_reason and self.encodes:
                    sound += await encoders[index].finish()
                ready = len(sound) if chunk.finish_reason else len(sound) // _UNIT * _UNIT
                scores = chunk.metadata.get("prompt_logprobs", [])
                chunk.metadata = {"sound": [sound[:ready]], "prompt_logprobs": scores}
                unsent[index] = sound[ready:]
                yield index, chunk

    def _has_news(self, chunk: Chunk) -> bool:
        return super()._has_news(chunk) or any(chunk.metadata["sound"])

    def _whole_content(self, index: int, reply: Chunk) -> Json:
        choice = super()._whole_content(index, reply)
        choice["message"]["audio"] = {"data": b"", "transcript": ""} | choice["message"]["audio"]
        return choice

    def _event_content(self, index: int, chunk: Chunk, first: bool) -> Json:
        choice = super()._event_content(index, chunk, first)
        audio = {
            "id": f"audio-{secrets.token_hex(16)}" if first else None,
            "data": b"".join(chunk.metadata["sound"]),
            "transcript": choice["delta"]["content"],
            # Nothing is kept, so a later turn cannot refer to it.
            "expires_at": int(time.time()) if chunk.finish_reason else None,
        }
        choice["delta"]["audio"] = {name: value for name, value in audio.items() if value}
        return choice
