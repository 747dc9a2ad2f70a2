"""What chat and plain completions share: the common fields, and the shape of a reply."""

import contextlib
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta, Struct

from mstar.config.strict import convert, describe_unknown
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.protocol import Chunk, GenerateRequest

Json = dict[str, Any]
TokenLimit = Annotated[int, Meta(ge=1)]


class StreamOptions(Struct):
    include_usage: bool = False


class Body(Struct, kw_only=True):
    # One engine serves one model, whatever name the client has for it.
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: TokenLimit | None = None
    # Labels for the client's own records.
    user: str = ""
    metadata: dict[str, Any] | None = None


B = TypeVar("B", bound=Body)

# OpenAI fields that we lack, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
}


def require_task(engine: Engine, task: str) -> None:
    if task not in engine.model.tasks:
        raise RequestError(f"model {engine.config.model!r} does not do {task}", 404)


def split_body(engine: Engine, data: Any, shape: type[B]) -> tuple[B, Json]:
    """The route's own fields, and the model's options. A null is the same as an absent field."""
    if not isinstance(data, dict):
        raise BadRequest("the body must be a JSON object")
    own, options = {}, {}
    option_names = engine.model.options_type.__struct_fields__
    for name, value in data.items():
        if value is None or value in _UNSUPPORTED.get(name, ()):
            continue
        if name in shape.__struct_fields__:
            own[name] = value
        elif name in option_names:
            options[name] = value
        elif name in _UNSUPPORTED:
            raise BadRequest(f"this value of {name!r} is not supported")
        else:
            raise BadRequest(
                describe_unknown("field", name, shape.__struct_fields__ + option_names)
            )
    body = convert(own, shape, BadRequest)
    if body.max_tokens:
        set_token_limit(options, body.max_tokens)
    return body, options


def set_token_limit(options: Json, limit: int) -> None:
    if options.setdefault("max_output_tokens", limit) != limit:
        raise BadRequest("max_tokens, max_completion_tokens and max_output_tokens disagree")


class Completion(ABC):
    """One request, checked and ready. Await `whole` or iterate over `events`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, engine: Engine, name: str, body: Body, request: GenerateRequest) -> None:
        self.stream = body.stream
        self.include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._engine = engine
        self._request = request
        request.request_id = f"{self.id_prefix}-{secrets.token_hex(16)}"
        self._header = {"id": request.request_id, "created": int(time.time()), "model": name}

    async def whole(self) -> Json:
        async with contextlib.aclosing(self._engine.generate(self._request)) as chunks:
            reply = Chunk.join_text([chunk async for chunk in chunks])
        return {
            **self._header,
            "object": self.whole_object,
            "choices": [self._choice(reply, self._whole_content(reply))],
            "usage": reply.usage and reply.usage.as_dict(),
        }

    async def events(self) -> AsyncGenerator[Json]:
        header, first = self._header | {"object": self.event_object}, True
        async with contextlib.aclosing(self._engine.generate(self._request)) as chunks:
            async for chunk in chunks:
                if chunk.data or chunk.token_ids or chunk.finish_reason:
                    choice = self._choice(chunk, self._event_content(chunk, first))
                    yield {**header, "choices": [choice]}
                    first = False
                if chunk.usage and self.include_usage:
                    yield {**header, "choices": [], "usage": chunk.usage.as_dict()}

    def _choice(self, chunk: Chunk, content: Json) -> Json:
        logprobs = self._logprobs(chunk) if chunk.logprobs else None
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": chunk.finish_reason}

    def _token_text(self, token: int) -> str:
        return self._engine.model.tokenizer.decode([token], special=True)

    @abstractmethod
    def _whole_content(self, reply: Chunk) -> Json: ...

    @abstractmethod
    def _event_content(self, chunk: Chunk, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, chunk: Chunk) -> Json: ...
