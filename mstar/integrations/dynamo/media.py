"""Speech, images and spoken chat, in the shapes that Dynamo's frontend carries."""

import base64
import contextlib
import time
from collections.abc import AsyncGenerator

import numpy as np

from mstar.api.openai.chat import ChatCompletion
from mstar.api.openai.completion import Json, set_token_limit
from mstar.api.openai.images import Images
from mstar.api.openai.messages import media_from_url
from mstar.api.openai.speech import Speech
from mstar.api.openai.spoken_chat import SpokenChat
from mstar.engine import Engine
from mstar.errors import BadRequest, SpeechTruncated
from mstar.integrations.dynamo.handlers import Translate, model_options
from mstar.media.raw import sound_file
from mstar.protocol import Chunk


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
            audio = await task.whole()
            # The frontend passes on no header of ours.
            if task.truncated:
                raise SpeechTruncated
            yield reply(audio)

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


async def _spoken_chat(
    engine: Engine, name: str, data: Json, include_usage: bool
) -> AsyncGenerator[Json]:
    """The frontend removes `delta.audio`, so speech goes out as `audio_url` content parts."""
    task = SpokenChat(engine, name, data)
    request = task.request
    if task.format not in ("wav", "pcm"):
        raise BadRequest("through Dynamo, audio.format must be 'wav' or 'pcm16'")
    if "logprobs" in request.options or data.get("n") not in (None, 1):
        raise BadRequest("through Dynamo, logprobs and an n above 1 cannot go with audio output")
    header = {"id": request.request_id, "object": "chat.completion.chunk", "model": name}

    def event(choices: list[Json]) -> Json:
        return {**header, "created": int(time.time()), "choices": choices}

    held: list[Chunk] = []
    async with contextlib.aclosing(engine.generate(request)) as chunks:
        async for chunk in chunks:
            held.append(chunk)
            if task.stream or chunk.finish_reason:
                delta = {"role": "assistant", "content": _content(held, task.format)}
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
