"""OpenAI chat messages to the engine's."""

import base64
from typing import Literal

from msgspec import Struct

from mstar.errors import BadRequest
from mstar.protocol import Detail, Media, Message


class _Url(Struct):
    url: str


class _ImageUrl(_Url):
    detail: Detail | None = None


class _InlineAudio(Struct):
    data: str
    # The content decides the format, so this is only a label.
    format: str = ""


class TextPart(Struct, tag="text"):
    text: str


class ImagePart(Struct, tag="image_url"):
    image_url: _ImageUrl


class AudioPart(Struct, tag="audio_url"):
    audio_url: _Url


class VideoPart(Struct, tag="video_url"):
    video_url: _Url


class InlineAudioPart(Struct, tag="input_audio"):
    input_audio: _InlineAudio


Part = TextPart | ImagePart | AudioPart | VideoPart | InlineAudioPart


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part] | None = None
    # Clients send our own replies back with these, empty.
    name: None = None
    refusal: None = None
    audio: None = None
    function_call: None = None
    tool_calls: tuple[()] | None = None
    annotations: tuple[()] | None = None


def to_messages(messages: list[ChatMessage]) -> list[Message]:
    return [
        Message(
            "system" if message.role == "developer" else message.role,
            [message.content]
            if isinstance(message.content, str)
            else [_to_part(part) for part in message.content or ()],
        )
        for message in messages
    ]


def decode_base64(text: str | bytes, what: str) -> bytes:
    """Line breaks are allowed, since the `base64` command adds them."""
    try:
        data = text.encode("ascii") if isinstance(text, str) else text
        return base64.b64decode(data.translate(None, b"\r\n "), validate=True)
    except ValueError:
        raise BadRequest(f"the {what} is not valid base64") from None


def media_from_url(modality: str, url: str, detail: Detail | None = None) -> Media:
    header, _, payload = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise BadRequest(f"send the {modality} as a base64 data: URL; this server fetches nothing")
    return Media(modality, decode_base64(payload, modality), detail=detail or "auto")


def _to_part(part: Part) -> str | Media:
    match part:
        case TextPart(text):
            return text
        case ImagePart(source):
            return media_from_url("image", source.url, source.detail)
        case AudioPart(source):
            return media_from_url("audio", source.url)
        case VideoPart(source):
            return media_from_url("video", source.url)
        case InlineAudioPart(audio):
            return Media("audio", decode_base64(audio.data, "audio"))
