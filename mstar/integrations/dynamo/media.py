"""Speech, images and spoken chat, in the shapes that Dynamo's frontend carries."""

import base64
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct, field

from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.integrations.dynamo.handlers import Translate, model_options
from mstar.media.raw import sound_file
from mstar.protocol import Chunk, GenerateRequest
from mstar.tasks.chat import ChatCompletion
from mstar.tasks.completion import Body, Json, TokenLimit, set_token_limit, split_body
from mstar.tasks.images import Images
from mstar.tasks.messages import ChatMessage, media_from_url, to_messages
from mstar.tasks.speech import Speech


def speech(engine: Engine, name: str) -> Translate:
    async def translate(request: Json) -> AsyncGenerator[Json]:
        body: Json = {"response_format": "wav"} | _flattened(request)
        in_parts = body.pop("frontend_accepts_audio_chunks", False)
        if body.pop("data_source", "b64_json") != "b64_json":
            raise BadRequest("data_source must be 'b64_json'; this server stores nothing")
        if "max_new_tokens" in body:
            set_token_limit(body, body.pop("max_new_tokens"))
        task = Speech(engine, body)
        if task.stream_format == "sse":
            raise BadRequest("Dynamo's frontend cannot send stream_format 'sse'")
        header: Json = {"id": task.request_id, "object": "audio.speech", "model": name}
        header |= {"status": "completed", "progress": 100, "created": int(time.time())}

        def reply(audio: bytes) -> Json:
            part = {"output_format": task.response_format, "b64_json": _base64(audio)}
            return header | {"data": [part]}

        if in_parts and task.stream:
            async with contextlib.aclosing(task.audio()) as parts:
                async for part in parts:
                    yield reply(part)
        else:
            yield reply(await task.whole())

    return translate


def images(engine: Engine) -> Translate:
    async def translate(request: Json) -> AsyncGenerator[Json]:
        body = _flattened(request)
        source = body.pop("input_reference", None)
        yield await Images(
            engine, body, [media_from_url("image", source)] if source else []
        ).whole()

    return translate


def text_chat(engine: Engine, name: str) -> Translate:
    """The frontend passes the OpenAI body on, and merges our events for a whole reply."""

    def translate(request: Json) -> AsyncGenerator[Json]:
        # These are for the frontend, which also decides whether its client gets a stream.
        body = {
            key: value
            for key, value in request.items()
            if key not in ("nvext", "stream_options", "mm_processor_kwargs")
        } | model_options(request)
        wishes = request.get("stream_options") or {}
        include_usage = bool(wishes.get("include_usage") or not body.get("stream"))
        if "audio" in (body.get("modalities") or ()):
            return _spoken_chat(engine, name, body, include_usage)
        if body.get("timestamps"):
            raise BadRequest("a chat reply has no place for timestamps")
        task = ChatCompletion(engine, name, body)
        task.include_usage = include_usage
        return task.events()

    return translate


class _Voice(Struct):
    voice: str | None = None
    format: Literal["wav", "pcm16"] = "wav"


class _SpokenBody(Body, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: TokenLimit | None = None
    modalities: list[Literal["text", "audio"]]
    audio: _Voice = field(default_factory=_Voice)


async def _spoken_chat(
    engine: Engine, name: str, data: Json, include_usage: bool
) -> AsyncGenerator[Json]:
    """The frontend removes `delta.audio`, so speech goes out as `audio_url` content parts."""
    body, options = split_body(engine, data, _SpokenBody)
    if body.max_completion_tokens:
        set_token_limit(options, body.max_completion_tokens)
    if body.audio.voice:
        options["voice"] = body.audio.voice
    if "logprobs" in options or body.n > 1 or body.min_tokens:
        raise BadRequest("logprobs, min_tokens and an n above 1 cannot go with audio output")
    request = GenerateRequest(
        messages=to_messages(body.messages),
        output_modalities=list(body.modalities),
        options=options,
        request_id=f"chatcmpl-{secrets.token_hex(16)}",
    )
    header = {"id": request.request_id, "object": "chat.completion.chunk", "model": name}

    def event(choices: list[Json]) -> Json:
        return {**header, "created": int(time.time()), "choices": choices}

    held: list[Chunk] = []
    async with contextlib.aclosing(engine.generate(request)) as chunks:
        async for chunk in chunks:
            held.append(chunk)
            if body.stream or chunk.finish_reason:
                delta = {"role": "assistant", "content": _content(held, body.audio.format)}
                yield event([{"index": 0, "delta": delta, "finish_reason": chunk.finish_reason}])
                held = []
            if chunk.usage and include_usage:
                yield event([]) | {"usage": chunk.usage.as_dict()}


def _content(chunks: list[Chunk], audio_format: str) -> str | list[Json]:
    """Beside audio, text must be a part as well: the frontend would lose a string."""
    text = "".join(chunk.text for chunk in chunks)
    if not (sounds := [chunk for chunk in chunks if chunk.modality == "audio" and chunk.data]):
        return text
    sound, rate = b"".join(chunk.data for chunk in sounds), sounds[0].metadata["sample_rate"]
    kind = f"audio/pcm;rate={rate}"
    if audio_format == "wav":
        kind, sound = "audio/wav", sound_file(np.frombuffer(sound, "<i2"), rate)
    speech = {"type": "audio_url", "audio_url": {"url": f"data:{kind};base64,{_base64(sound)}"}}
    return [{"type": "text", "text": text}, speech] if text else [speech]


def _flattened(request: Json) -> Json:
    """The client's own fields, which the frontend sorts into three places."""
    extensions = dict(request.get("nvext") or {})
    extensions.pop("annotations", None)
    unknown = (request.get("extra_args") or {}).get("media_passthrough") or {}
    known = {key: value for key, value in request.items() if key not in ("nvext", "extra_args")}
    places = (known, unknown, extensions)
    return {key: value for place in places for key, value in place.items() if value is not None}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
