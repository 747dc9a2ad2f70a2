"""What chat and plain completions share: the common fields, and the shape of a reply."""

import asyncio
import contextlib
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta, Struct

from mstar.api.encoded import EncodedList
from mstar.api.openai.choices import MAX_CHOICES, MAX_CHOICES_WITH_FILES, generate_choices
from mstar.api.openai.fields import given_fields, split_fields
from mstar.config.strict import convert
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.protocol import Chunk, GenerateRequest, Usage

Json = dict[str, Any]
TokenLimit = Annotated[int, Meta(ge=1)]

# A whole reply's chunks are joined in runs of this many. Millions would stall the collector.
_RUN = 64


class StreamOptions(Struct):
    include_usage: bool = False


class Body(Struct, kw_only=True):
    # One engine serves one model, whatever name the client has for it.
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: TokenLimit | None = None
    # Load generators send it beside ignore_eos.
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    # Labels for the client's own records.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, Any] | None = None


B = TypeVar("B", bound=Body)

# OpenAI fields that we or some models lack, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "service_tier": ("auto", "default"),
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
    """The route's own fields, and the model's options."""
    fields, options_type = given_fields(data), engine.model.options_type
    for name, harmless in _UNSUPPORTED.items():
        is_known = name in shape.__struct_fields__ or name in options_type.__struct_fields__
        if name in fields and not is_known and fields.pop(name) not in harmless:
            raise BadRequest(f"this value of {name!r} is not supported")
    own, options = split_fields(fields, shape, options_type)
    body = convert(own, shape, BadRequest)
    if body.max_tokens:
        set_token_limit(options, body.max_tokens)
    return body, options


def set_token_limit(options: Json, limit: int) -> None:
    if options.setdefault("max_output_tokens", limit) != limit:
        raise BadRequest("max_tokens, max_completion_tokens and max_output_tokens disagree")


def _check_min_tokens(least: int, options: Json) -> None:
    """It is accepted where the other fields already see to it."""
    limit = options.get("max_output_tokens")
    endless = options.get("ignore_eos") and not (
        options.get("stop") or options.get("stop_token_ids")
    )
    if least and not (endless and isinstance(limit, int) and least <= limit):
        raise BadRequest("min_tokens needs ignore_eos, no stops, and a max_tokens at least as high")


class _WholeChoice:
    def __init__(self) -> None:
        self.runs: list[Chunk] = []
        self.latest: list[Chunk] = []
        self.logprobs: Json = {}

    def add(self, chunk: Chunk) -> None:
        self.latest.append(chunk)
        if len(self.latest) == _RUN:
            self.runs.append(Chunk.join_text(self.latest))
            self.latest = []

    def add_logprobs(self, logprobs: Json) -> None:
        for name, entries in logprobs.items():
            if name not in self.logprobs:
                self.logprobs[name] = None if entries is None else EncodedList()
            if entries:
                self.logprobs[name].extend(entries)


class Completion(ABC):
    """One request, checked and ready. Await `whole` or iterate over `events`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(
        self, engine: Engine, name: str, body: Body, requests: list[GenerateRequest]
    ) -> None:
        """`requests` has one entry per prompt."""
        _check_min_tokens(body.min_tokens, requests[0].options)
        self.stream = body.stream
        self.include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._engine = engine
        self._requests = requests
        self._n = body.n
        self._count = len(requests) * body.n
        if self._count > MAX_CHOICES:
            raise BadRequest(f"'n' times the number of prompts may be at most {MAX_CHOICES}")
        if body.n > MAX_CHOICES_WITH_FILES and requests[0].media:
            raise BadRequest(f"with files, 'n' may be at most {MAX_CHOICES_WITH_FILES}")
        reply_id = f"{self.id_prefix}-{secrets.token_hex(16)}"
        for request in requests:
            request.request_id = reply_id
        self._header = {"id": reply_id, "created": int(time.time()), "model": name}
        self._usage = Usage()
        self._token_texts: dict[int, str] = {}

    async def whole(self) -> Json:
        """For `encode_json`. Log-probabilities are encoded as they come: there may be millions."""
        replies = [_WholeChoice() for _ in range(self._count)]
        async with contextlib.aclosing(self._chunks(streamed=False)) as chunks:
            async for index, chunk in chunks:
                if chunk.logprobs:
                    replies[index].add_logprobs(self._logprobs(chunk))
                    chunk.logprobs = []
                    await asyncio.sleep(0)
                replies[index].add(chunk)
        choices = []
        for index, gathered in enumerate(replies):
            if index:
                await asyncio.sleep(0)
            reply = Chunk.join_text(gathered.runs + gathered.latest)
            choice = self._choice(index, reply, self._whole_content(index, reply))
            choices.append(choice | {"logprobs": gathered.logprobs or None})
        usage = self._usage.as_dict()
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": usage}

    async def events(self) -> AsyncGenerator[Json]:
        header, begun = self._header | {"object": self.event_object}, set()
        async with contextlib.aclosing(self._chunks(streamed=True)) as chunks:
            async for index, chunk in chunks:
                if chunk.logprobs:
                    await asyncio.sleep(0)
                if self._has_news(chunk):
                    content = self._event_content(index, chunk, index not in begun)
                    yield {**header, "choices": [self._choice(index, chunk, content)]}
                    begun.add(index)
        if self.include_usage:
            yield {**header, "choices": [], "usage": self._usage.as_dict()}

    def _chunks(self, streamed: bool) -> AsyncGenerator[tuple[int, Chunk]]:
        return generate_choices(self._engine, self._requests, self._n)

    def _has_news(self, chunk: Chunk) -> bool:
        return bool(chunk.data or chunk.token_ids or chunk.finish_reason)

    def _choice(self, index: int, chunk: Chunk, content: Json) -> Json:
        """Also counts the chunk's usage. A prompt counts once, however many choices it has."""
        if chunk.usage:
            self._usage.completion_tokens += chunk.usage.completion_tokens
            self._usage.prompt_tokens += 0 if index % self._n else chunk.usage.prompt_tokens
        logprobs = self._logprobs(chunk) if chunk.logprobs else None
        return {
            "index": index,
            "logprobs": logprobs,
            "finish_reason": chunk.finish_reason,
        } | content

    def _token_text(self, token: int) -> str:
        if token not in self._token_texts:
            self._token_texts[token] = self._engine.model.tokenizer.decode([token], special=True)
        return self._token_texts[token]

    @abstractmethod
    def _whole_content(self, index: int, reply: Chunk) -> Json: ...

    @abstractmethod
    def _event_content(self, index: int, chunk: Chunk, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, chunk: Chunk) -> Json: ...
