"""Answers tensor requests from an engine: whole, streamed, or fed live as a sequence."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

from mstar.api.openai.choices import generate_choices
from mstar.engine import Engine, LiveCall
from mstar.errors import BadRequest, RequestError, SpeechTruncated
from mstar.integrations.kserve.request import InferRequest
from mstar.integrations.kserve.response import InferResponse
from mstar.integrations.kserve.signature import Tensors
from mstar.integrations.uploads import within_upload_memory
from mstar.protocol import Chunk

# Each response, and whether it is the request's last.
Responses = AsyncGenerator[tuple[Tensors, bool]]
# How long the end of a live call's reply waits for a client that has stopped sending.
_UNCOLLECTED_SECONDS = 60


@dataclass
class Inference:
    """One request. With a `sequence` id it is one of those that make up a live call."""

    inputs: Tensors
    parameters: dict[str, Any]
    sequence: int | str = 0
    starts: bool = False
    ends: bool = False
    # The one that the request was routed by, where a frontend has a model for each.
    adapter: str | None = None
    # For the log and traces. Without `headers`, the frontend has opened the request's scope.
    request_id: str | None = None
    headers: dict[str, str] | None = None


@dataclass
class _Live:
    request: InferRequest
    reply: InferResponse
    call: LiveCall | None = None
    # Unless the first request streams the reply, this collects it for the later ones.
    reader: asyncio.Task[None] | None = None
    # Requests take effect in the order in which they came.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Service:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._live: dict[int | str, _Live] = {}

    async def health(self) -> str | None:
        return self._engine.health()

    async def answer(self, inference: Inference) -> Responses:
        """Raises `RequestError`. Closing the generator aborts the request."""
        with (
            self._engine.request_scope(inference.request_id, headers=inference.headers),
            within_upload_memory(self._engine, inference.inputs),
        ):
            request = InferRequest(self._engine.model, inference.inputs, inference.parameters)
            if inference.adapter and request.adapter not in (None, inference.adapter):
                raise BadRequest("lora_name and the model's name are different adapters")
            request.adapter = request.adapter or inference.adapter
            if not inference.sequence:
                responses = await self._answer_once(request)
            elif inference.starts:
                responses = self._start(inference, request)
            else:
                responses = self._continue(inference, request)
            async with contextlib.aclosing(responses):
                async for response in responses:
                    yield response

    async def _answer_once(self, request: InferRequest) -> Responses:
        request.require_input()
        reply = InferResponse(self._engine.model, request)
        if request.count > 1:
            chunks = generate_choices(self._engine, [request.to_engine()], request.count)
        else:
            call = await self._engine.submit(request.to_engine())
            reply.prompt_tokens, chunks = call.prompt_tokens, _numbered(call)
        return _responses(reply, chunks, request.stream)

    async def _start(self, inference: Inference, request: InferRequest) -> Responses:
        key = inference.sequence
        if key in self._live:
            raise RequestError(f"sequence {key!r} is already open", 409)
        if request.count > 1:
            raise BadRequest("n must be 1 in a sequence")
        live = self._live[key] = _Live(request, InferResponse(self._engine.model, request))
        try:
            async with live.turn:
                call = live.call = await self._engine.open_call(request.to_engine())
                live.reply.prompt_tokens = call.prompt_tokens
                if inference.ends:
                    await call.end_input()
                if not request.stream:
                    live.reader = asyncio.create_task(_collect(live.reply, call))
                    live.reader.add_done_callback(lambda _: self._forget_later(key, live))
                    outputs = await self._so_far(inference, live)
            if request.stream:
                responses = _responses(live.reply, _numbered(call), stream=True)
                async with contextlib.aclosing(responses):
                    async for outputs, last in responses:
                        if last:
                            self._forget(key, live)
                        yield outputs, last
                return
        except BaseException:
            self._forget(key, live)
            raise
        yield outputs, True

    async def _continue(self, inference: Inference, request: InferRequest) -> Responses:
        key = inference.sequence
        if (live := self._live.get(key)) is None:
            raise BadRequest(f"sequence {key!r} is not open; begin it with sequence_start")
        if request.departs_from(live.request):
            raise BadRequest("only the first request of a sequence can set options and outputs")
        try:
            async with live.turn:
                if live.call is None:
                    raise BadRequest(f"sequence {key!r} did not start")
                for part in request.parts:
                    await live.call.append(part)
                if inference.ends:
                    await live.call.end_input()
                response = await self._so_far(inference, live) if live.reader else {}
        except BaseException:
            self._forget(key, live)
            raise
        yield response, True

    async def _so_far(self, inference: Inference, live: _Live) -> Tensors:
        """The last request of a sequence waits for the rest of the reply."""
        assert live.reader
        if inference.ends or live.reader.done():
            await live.reader
        if inference.ends:
            self._forget(inference.sequence, live)
        return await live.reply.take()

    def _forget_later(self, key: int | str, live: _Live) -> None:
        if live.reader and not live.reader.cancelled():
            # The next request reports a failure, if one comes.
            live.reader.exception()
        if self._live.get(key) is live:
            asyncio.get_running_loop().call_later(_UNCOLLECTED_SECONDS, self._forget, key, live)

    def _forget(self, key: int | str, live: _Live) -> None:
        if live.call:
            live.call.abort()
        if self._live.get(key) is live:
            del self._live[key]


async def _responses(
    reply: InferResponse, chunks: AsyncGenerator[tuple[int, Chunk]], stream: bool
) -> Responses:
    async with contextlib.aclosing(chunks):
        async for index, chunk in chunks:
            if chunk.logprobs:
                # Many chunks may be ready, and encoding these takes a while.
                await asyncio.sleep(0)
            reply.add(index, chunk)
            if reply.hides_truncation:
                if stream:
                    yield await reply.take(), False
                raise SpeechTruncated
            if stream or reply.is_complete:
                yield await reply.take(), reply.is_complete


async def _collect(reply: InferResponse, call: LiveCall) -> None:
    async for chunk in call.chunks():
        reply.add(0, chunk)
    if reply.hides_truncation:
        raise SpeechTruncated


async def _numbered(call: LiveCall) -> AsyncGenerator[tuple[int, Chunk]]:
    async with contextlib.aclosing(call.chunks()) as chunks:
        async for chunk in chunks:
            yield 0, chunk
