"""A request's input items to chat messages."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from mstar.api.fields import Json
from mstar.config.strict import convert
from mstar.errors import BadRequest

_MAX_ENTRIES = 8192
_KEEPS_NO_FILES = "this server keeps no files; send the content as a URL or a base64 data: URL"
_REFUSED = {
    "item_reference": "this server stores no items; send the item itself",
    "input_file": "this server reads no documents; send their text, or their pages as pictures",
}


class _Part(Struct, kw_only=True):
    # Prefixes are cached without these marks.
    prompt_cache_breakpoint: Any = None
    cache_control: Any = None


class _InputText(_Part, tag="input_text"):
    text: str


class _OutputText(_InputText, tag="output_text"):
    # Clients send replies back with these.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


class _Refusal(_Part, tag="refusal"):
    refusal: str


class _Image(_Part, tag="input_image"):
    image_url: str = ""
    detail: Literal["auto", "low", "high", "original"] = "auto"
    file_id: str = ""


class _Audio(_Part, tag="input_audio"):
    audio_url: str = ""
    # The form that chat has.
    input_audio: dict[str, Any] | None = None
    format: dict[str, Any] | None = None
    file_id: str = ""


_Content = str | list[_InputText | _OutputText | _Refusal | _Image | _Audio]


class _Item(Struct, kw_only=True):
    # Clients send output items back with these.
    id: str = ""
    status: str = ""
    provider_data: Any = None


class _Message(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    phase: str = ""


class _OfCall(_Item, kw_only=True):
    call_id: str
    caller: Any = None
    namespace: str = ""


class _Call(_OfCall, tag="function_call"):
    name: str
    arguments: str
    parsed_arguments: Any = None
    is_async: bool = field(default=False, name="async")


class _CallOutput(_OfCall, tag="function_call_output"):
    output: _Content
    name: str = ""


class _Thought(Struct):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class _Reasoning(_Item, tag="reasoning"):
    content: list[_Thought] = field(default_factory=list)
    summary: list[_Thought] = field(default_factory=list)
    # Only the provider that wrote it can read it.
    encrypted_content: str = ""


Items = Annotated[list[dict[str, Any]], Meta(max_length=_MAX_ENTRIES)]
_Parsed = list[_Message | _Call | _CallOutput | _Reasoning]


def to_chat_messages(instructions: str, given: str | Items) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if sum(len(v) for item in items for v in item.values() if isinstance(v, list)) > _MAX_ENTRIES:
        raise BadRequest(f"the input may have {_MAX_ENTRIES} parts")
    for item in convert([_tidied(item) for item in items], _Parsed, BadRequest, "input"):
        match item:
            case _Message(role="assistant"):
                _assistant_turn(messages, "content")["content"] = _content(item.content)
            case _Message(role="system" | "developer") if _is_one_system_message(messages):
                # Many chat templates take only one.
                messages[0]["content"] = _joined(messages[0]["content"], _content(item.content))
            case _Message():
                messages.append({"role": item.role, "content": _content(item.content)})
            case _Call():
                function = {"name": item.name, "arguments": item.arguments}
                calls = _assistant_turn(messages).setdefault("tool_calls", [])
                calls.append({"id": item.call_id, "function": function})
            case _CallOutput():
                answer = {"tool_call_id": item.call_id, "content": _content(item.output)}
                messages.append({"role": "tool", **answer})
            case _Reasoning() if thoughts := item.content or item.summary:
                text = "\n".join(thought.text for thought in thoughts)
                _assistant_turn(messages, "reasoning_content")["reasoning_content"] = text
    return messages


def _tidied(item: Json) -> Json:
    """Without the nulls of a dumped reply, and with the type that a message may leave out."""
    tidy = {"type": "message" if "role" in item else "item_reference"} | _given(item)
    for name, value in tidy.items():
        if isinstance(value, list):
            tidy[name] = [_given(part) if isinstance(part, dict) else part for part in value]
    return _given(tidy)


def _given(entry: Json) -> Json:
    if isinstance(kind := entry.get("type"), str) and kind in _REFUSED:
        raise BadRequest(f"input: {_REFUSED[kind]}")
    return {name: value for name, value in entry.items() if value is not None}


def _assistant_turn(messages: list[Json], lacking: str = "") -> Json:
    """The reasoning, text and calls of one reply are separate items, but one chat message."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _is_one_system_message(messages: list[Json]) -> bool:
    return len(messages) == 1 and messages[0]["role"] in ("system", "developer")


def _joined(first: str | list[Json], second: str | list[Json]) -> str | list[Json]:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*_as_parts(first), *_as_parts(second)]


def _as_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _content(content: _Content) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if len(content) == 1 and isinstance(content[0], _InputText):
        return content[0].text
    return [_part(part) for part in content]


def _part(part: _InputText | _Refusal | _Image | _Audio) -> Json:
    match part:
        case _InputText(text) | _Refusal(text):
            return {"type": "text", "text": text}
        case _ if part.file_id:
            raise BadRequest(f"file_id: {_KEEPS_NO_FILES}")
        case _Image(url, detail):
            return {"type": "image_url", "image_url": {"url": url, "detail": detail}}
        case _Audio(input_audio=inline) if inline:
            return {"type": "input_audio", "input_audio": inline}
    return {"type": "audio_url", "audio_url": {"url": part.audio_url}}
