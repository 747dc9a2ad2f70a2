"""Speech, images and spoken chat, in the shapes that Dynamo's frontend carries."""

import base64
import contextlib
import time
from collections.abc import AsyncGenerator

import numpy as np

from mstar.api.fields import Json, given_fields
from mstar.api.openai.images import Images
from mstar.api.openai.messages import media_from_url
from mstar.api.openai.speech import Speech
from mstar.api.openai.spoken_chat import SpokenChat
from mstar.engine import Engine
from mstar.errors import BadRequest, SpeechTruncated
from mstar.media.raw import sound_file


async def speech(engine: Engine, name: str, request: Json) -> AsyncGenerator[Json]:
    body: Json = {"response_format": "wav"} | _flattened(request)
    in_parts = body.pop("frontend_accepts_audio_chunks", False)
    if body.pop("data_source", "b64_json") != "b64_json":
        raise BadRequest("data_source must be 'b64_json'; this server stores nothing")
    # The frontend has no stream_format 'sse'. Its Content-Type tells clients that they get audio.
    task = Speech(engine, name, body)
    header: Json = {
        "id": task.request_id,
        "object": "audio.speech",
        "model": body.get("model", name),
    }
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


async def images(engine: Engine, name: str, request: Json) -> AsyncGenerator[Json]:
    body = _flattened(request)
    source = body.pop("input_reference", None)
    sources = [media_from_url("image", source)] if source else []
    yield await Images(engine, name, body, sources).whole()


async def spoken_chat(task: SpokenChat, engine: Engine) -> AsyncGenerator[Json]:
    """The frontend removes `delta.audio`, so speech goes out as `audio_url` content parts."""
    if task.format not in ("wav", "pcm"):
        raise BadRequest("through Dynamo, audio.format must be 'wav' or 'pcm16'")
    if {"logprobs", "prompt_logprobs"} & task.request.options.keys() or task.n > 1:
        raise BadRequest("through Dynamo, logprobs and an n above 1 cannot go with audio output")
    is_wav, rate, task.encodes = task.format == "wav", engine.model.sample_rate, False

    def with_parts(event: Json) -> Json:
        for choice in event["choices"]:
            delta = choice["delta"] = choice.pop("message", None) or choice["delta"]
            if sound := delta.pop("audio").get("data"):
                kind = "audio/wav" if is_wav else f"audio/pcm;rate={rate}"
                file = sound_file(np.frombuffer(sound, "<i2"), rate) if is_wav else sound
                url = {"url": f"data:{kind};base64,{_base64(file)}"}
                # Beside audio, text must be a part as well: the frontend would lose a string.
                text = [{"type": "text", "text": delta["content"]}] if delta["content"] else []
                delta["content"] = [*text, {"type": "audio_url", "audio_url": url}]
        return event | {"object": task.event_object}

    if not task.stream:
        yield with_parts(await task.whole())
        return
    async with contextlib.aclosing(task.events()) as events:
        async for event in events:
            yield with_parts(event)


def _flattened(request: Json) -> Json:
    """The client's own fields, which the frontend sorts into three places."""
    extensions = given_fields(request.get("nvext") or {})
    extensions.pop("annotations", None)
    unknown = (request.get("extra_args") or {}).get("media_passthrough") or {}
    known = {key: value for key, value in request.items() if key not in ("nvext", "extra_args")}
    return given_fields(known) | given_fields(unknown) | extensions


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
