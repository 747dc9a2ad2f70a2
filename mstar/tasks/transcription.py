"""Speech to text."""

import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from mstar.config.strict import convert
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.protocol import GenerateRequest, Media, Message
from mstar.tasks.completion import Json, require_task


class _Fields(Struct):
    model: str = ""
    prompt: str = ""
    stream: bool = False
    response_format: Literal["json", "text"] = "json"


class Transcription:
    """`form` holds the upload's text fields. Those that are not the route's are model options."""

    def __init__(self, engine: Engine, recording: Media, form: Mapping[str, str]) -> None:
        require_task(engine, "transcription")
        given = {name: value for name, value in form.items() if value}
        own = {name: given.pop(name) for name in _Fields.__struct_fields__ if name in given}
        if own.get("response_format") not in (None, "json", "text"):
            raise BadRequest("response_format must be 'json' or 'text'")
        fields = convert(own, _Fields, BadRequest, from_text=True)
        self.stream, self.response_format = fields.stream, fields.response_format
        self._engine = engine
        self._request = GenerateRequest(
            messages=[Message("user", [recording, fields.prompt])],
            output_modalities=["text"],
            options={name: _typed(name, value) for name, value in given.items()},
        )

    async def whole(self) -> Json:
        *_, done = [event async for event in self.events()]
        return {"text": done["text"], "usage": done["usage"]}

    async def events(self) -> AsyncGenerator[Json]:
        text = ""
        async with contextlib.aclosing(self._engine.generate(self._request)) as chunks:
            async for chunk in chunks:
                if delta := chunk.text if text else chunk.text.lstrip():
                    text += delta
                    yield {"type": "transcript.text.delta", "delta": delta}
                if counts := chunk.usage:
                    usage = {
                        "type": "tokens",
                        "input_tokens": counts.prompt_tokens,
                        "output_tokens": counts.completion_tokens,
                        "total_tokens": counts.prompt_tokens + counts.completion_tokens,
                    }
                    yield {"type": "transcript.text.done", "text": text, "usage": usage}


def _typed(name: str, value: str) -> Any:
    """A form has only text: numbers, booleans and lists are written in it as JSON."""
    try:
        parsed = msgspec.json.decode(value)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return value
    return value if name == "stop" and not isinstance(parsed, list) else parsed
