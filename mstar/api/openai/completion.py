"""What chat and plain completions share: the common fields, and the shape of a reply."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import ClassVar

from msgspec import Struct

from mstar.api.encoded import EncodedList
from mstar.api.fields import Json
from mstar.api.hints import ignore_hints
from mstar.api.models import choose_adapter
from mstar.api.openai.choices import Choices, generate_choices
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.protocol import Chunk, GenerateRequest, Usage
from mstar.telemetry.scope import current_request_id

# A whole reply's chunks are joined in runs of this many. Millions would stall the collector.
_RUN = 64


class StreamOptions(Struct):
    include_usage: bool = False
    # It asks for padding, which clients skip.
    include_obfuscation: bool = False
    # A hint, which load generators send to vLLM.
    continuous_usage_stats: bool = False


class Body(Choices, kw_only=True):
    model: str = ""
    stream: bool = False
    echo: bool = False
    stream_options: StreamOptions | None = None


def require_task(engine: Engine, task: str) -> None:
    if task not in engine.model.tasks:
        raise RequestError(f"model {engine.config.model!r} does not do {task}", 404)


def token_counts(usage: Usage) -> Json:
    """Under the names that OpenAI's audio routes and Realtime give them."""
    names = ("input_tokens", "output_tokens", "total_tokens")
    return dict(zip(names, usage.as_dict().values(), strict=False))


class _WholeChoice:
    def __init__(self) -> None:
        self.runs: list[Chunk] = []
        self.latest: list[Chunk] = []
        self.logprobs: Json = {}
        self.prompt_logprobs = EncodedList()

    def add(self, chunk: Chunk) -> None:
        if chunk.metadata:
            self.prompt_logprobs.extend(chunk.metadata.pop("prompt_logprobs", []))
            chunk.metadata.pop("prompt_token_ids", None)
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
        self.stream = body.stream
        streaming = body.stream_options or StreamOptions()
        self.include_usage = streaming.include_usage
        ignore_hints(engine, {"continuous_usage_stats": streaming.continuous_usage_stats})
        self._engine = engine
        self._requests = requests
        self.n, self._echo = body.n, body.echo
        self._asks_for_prompt_logprobs = "prompt_logprobs" in requests[0].options
        reply_id = f"{self.id_prefix}-{current_request_id()}"
        adapter = choose_adapter(engine, name, body.model)
        for request in requests:
            request.adapter = adapter
        self._header = {"id": reply_id, "created": int(time.time()), "model": adapter or name}
        self._usage = Usage()
        self._token_texts: dict[int, str] = {}

    async def whole(self) -> Json:
        """For `encode_json`. Log-probabilities are encoded as they come: there may be millions."""
        replies = [_WholeChoice() for _ in range(len(self._requests) * self.n)]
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
        whole = {**self._header, "object": self.whole_object, "choices": choices, "usage": usage}
        if "prompt_logprobs" in self._requests[0].options:
            self._add_prompt_logprobs(whole, [gathered.prompt_logprobs for gathered in replies])
        return whole

    async def events(self) -> AsyncGenerator[Json]:
        if self._asks_for_prompt_logprobs:
            raise BadRequest("a streamed reply has no place for prompt_logprobs")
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
        return self._echoed(self._generate()) if self._echo else self._generate()

    def _generate(self) -> AsyncGenerator[tuple[int, Chunk]]:
        return generate_choices(self._engine, self._requests, self.n)

    async def _echoed(
        self, chunks: AsyncGenerator[tuple[int, Chunk]]
    ) -> AsyncGenerator[tuple[int, Chunk]]:
        begun = set()
        async with contextlib.aclosing(chunks):
            async for index, chunk in chunks:
                if index not in begun and chunk.modality == "text":
                    begun.add(index)
                    yield (
                        index,
                        Chunk("text", self._echo_of(self._requests[index // self.n]).encode()),
                    )
                yield index, chunk

    def _echo_of(self, request: GenerateRequest) -> str:
        """A chat repeats its last message, if the reply has the same role."""
        last, options = request.messages[-1], request.options
        continues = options.get("continue_final_message")
        if last.role != "assistant" and options.get("add_generation_prompt", not continues):
            return ""
        return "\n".join(part for part in last.parts if isinstance(part, str))

    def _add_prompt_logprobs(self, whole: Json, by_choice: list[EncodedList]) -> None:
        whole["prompt_logprobs"] = by_choice[0]

    def _has_news(self, chunk: Chunk) -> bool:
        return bool(chunk.data or chunk.reasoning or chunk.token_ids or chunk.finish_reason)

    def _choice(self, index: int, chunk: Chunk, content: Json) -> Json:
        """Also counts the chunk's usage. A prompt counts once, however many choices it has."""
        if chunk.usage:
            self._usage.completion_tokens += chunk.usage.completion_tokens
            self._usage.prompt_tokens += 0 if index % self.n else chunk.usage.prompt_tokens
            if (count := chunk.usage.reasoning_tokens) is not None:
                self._usage.reasoning_tokens = (self._usage.reasoning_tokens or 0) + count
        logprobs = self._logprobs(chunk) if chunk.logprobs else None
        common = {"index": index, "logprobs": logprobs, "finish_reason": chunk.finish_reason}
        return common | content

    def _token_text(self, token: int) -> str:
        if token not in self._token_texts:
            self._token_texts[token] = self._engine.model.tokenizer.decode([token], special=True)
        return self._token_texts[token]

    def _whole_content(self, index: int, reply: Chunk) -> Json:
        return self._event_content(index, reply, first=True)

    @abstractmethod
    def _event_content(self, index: int, chunk: Chunk, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, chunk: Chunk) -> Json: ...
