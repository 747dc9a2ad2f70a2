"""OpenAI chat messages to the engine's."""

import base64
import json
import re
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from msgspec import Meta, Struct

from mstar.errors import BadRequest
from mstar.protocol import Detail, Media, Message, ToolCall

ROLE_ALIASES = {"developer": "system"}

_SLICE = 2**18
# A browser's media type may hold commas, as in "video/webm;codecs=vp8,opus".
_DATA_URL = re.compile(r"data:.{0,4096}?;base64,", re.IGNORECASE)


class _Url(Struct):
    url: str


class _ImageUrl(_Url):
    detail: Literal[Detail, "original"] | None = None
    # LiteLLM's media type. The content decides the format.
    format: str | None = None


class _VideoUrl(_Url):
    # Dynamo's frontend adds this to every video.
    detail: Literal["auto"] | None = None


class _InlineAudio(Struct):
    data: str
    # The content decides the format, so this is only a label.
    format: str = ""


class _Part(Struct, kw_only=True):
    # Clients mark prefixes and files to cache with these, which here are cached anyway.
    cache_control: Any = None
    prompt_cache_breakpoint: Any = None
    uuid: Any = None
    # Frameworks send a reply's parts back with these, for their own records.
    annotations: Any = None
    provider_specific_fields: Any = None


class TextPart(_Part, tag="text"):
    text: str


class RefusalPart(_Part, tag="refusal"):
    refusal: str


class ImagePart(_Part, tag="image_url"):
    image_url: _ImageUrl


class AudioPart(_Part, tag="audio_url"):
    audio_url: _Url


class VideoPart(_Part, tag="video_url"):
    video_url: _VideoUrl


class InlineAudioPart(_Part, tag="input_audio"):
    input_audio: _InlineAudio


Part = TextPart | RefusalPart | ImagePart | AudioPart | VideoPart | InlineAudioPart


class _Called(Struct):
    name: str
    # Some frameworks send back the object that they parsed.
    arguments: str | dict[str, Any]
    # The `openai` package's `parse` adds this to replies, which clients then send back.
    parsed_arguments: Any = None
    provider_specific_fields: Any = None


class _ToolCall(Struct):
    id: str
    function: _Called
    type: Literal["function"] = "function"
    # Declared so that a call of this other type is refused for its type.
    custom: Any = None
    # Left over from a stream's deltas.
    index: int | None = None
    # Frameworks keep other providers' signatures and cache marks in these.
    provider_specific_fields: Any = None
    extra_content: Any = None
    cache_control: Any = None


class _EarlierSpeech(Struct):
    """The `audio` of a reply that a client sends back. Only its transcript is read."""

    id: str
    transcript: str | None = None
    data: str | None = None
    expires_at: int | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: Annotated[str, Meta(max_length=256)] | None = None
    # Servers give a turn's thoughts under either name.
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    audio: _EarlierSpeech | None = None
    function_call: None = None
    # Clients send replies back with these, which repeat the above or are for their own records.
    annotations: list[Any] | None = None
    parsed: Any = None
    reasoning_details: Any = None
    thinking_blocks: Any = None
    provider_specific_fields: Any = None
    cache_control: Any = None

    def __post_init__(self) -> None:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the role 'assistant' has tool_calls")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("the role 'tool' and a tool_call_id go together")
        if self.refusal and not self.content:
            self.content = self.refusal
        if self.audio and self.role != "assistant":
            raise ValueError("only the role 'assistant' has audio; send an input_audio part")
        if self.audio and self.content is None:
            if self.audio.transcript is None:
                raise ValueError("this server keeps no audio; send its transcript as the content")
            self.content = self.audio.transcript


def to_messages(messages: list[ChatMessage]) -> list[Message]:
    turns = []
    made: set[str] = set()
    for message in messages:
        calls = [
            ToolCall(call.id, call.function.name, _as_text(call.function.arguments))
            for call in message.tool_calls or ()
        ]
        made.update(call.id for call in calls)
        if (answered := message.tool_call_id) is not None and answered not in made:
            raise BadRequest(f"tool_call_id {answered!r:.80} is in no earlier message's tool_calls")
        content = [TextPart(given)] if isinstance(given := message.content, str) else given
        role = ROLE_ALIASES.get(message.role, message.role)
        parts = [_to_part(part) for part in content or ()]
        thoughts = message.reasoning_content or message.reasoning
        turns.append(Message(role, parts, calls, answered, message.name or None, thoughts or None))
    return turns


def _as_text(arguments: str | dict[str, Any]) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def decode_base64(text: str | bytes, what: str) -> bytes:
    """Line breaks are allowed, since the `base64` command adds them."""
    pieces, rest = [], b""
    try:
        # In slices, so that a thread which decodes a large file lets go of the GIL.
        for start in range(0, len(text), _SLICE):
            piece = text[start : start + _SLICE]
            data = piece.encode("ascii") if isinstance(piece, str) else piece
            data = rest + data.translate(None, b"\r\n ")
            whole = len(data) if start + _SLICE >= len(text) else len(data) // 4 * 4
            pieces.append(base64.b64decode(data[:whole], validate=True))
            rest = data[whole:]
        return b"".join(pieces)
    except ValueError:
        raise BadRequest(f"the {what} is not valid base64") from None


def media_from_url(modality: str, url: str, detail: Detail | None = None) -> Media:
    """An http or https URL is left for the engine to fetch."""
    if url[:8].lower().startswith(("http://", "https://")):
        return Media(modality, b"", detail=detail or "auto", url=url)
    if not (header := _DATA_URL.match(url)):
        raise BadRequest(f"send the {modality} as an http or https URL, or a base64 data: URL")
    name = unquote(header[0].partition(";name=")[2].partition(";")[0][:200])
    return Media(modality, decode_base64(url[header.end() :], modality), name, detail or "auto")


def _to_part(part: Part) -> str | Media:
    match part:
        case TextPart(text) | RefusalPart(text):
            return text
        case ImagePart(source):
            # By default a picture already keeps its size, as far as the model allows.
            detail = None if source.detail == "original" else source.detail
            return media_from_url("image", source.url, detail)
        case AudioPart(source):
            return media_from_url("audio", source.url)
        case VideoPart(source):
            return media_from_url("video", source.url)
        case InlineAudioPart(audio) if _DATA_URL.match(audio.data):
            return media_from_url("audio", audio.data)
        case InlineAudioPart(audio):
            return Media("audio", decode_base64(audio.data, "audio"))
