"""Several replies to one request: `n` for each of its prompts, each an engine request."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncGenerator
from typing import Annotated

from msgspec import Meta, Struct, structs

from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.protocol import Chunk, GenerateRequest

MAX_CHOICES = 128
# Each choice decodes and encodes the files again.
_MAX_CHOICES_WITH_FILES = 8


class Choices(Struct, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1


async def generate_choices(
    engine: Engine, requests: list[GenerateRequest], n: int
) -> AsyncGenerator[tuple[int, Chunk]]:
    """Chunks as they come, each with its choice's index. Choices of one prompt are neighbours.

    Nothing comes until all have been accepted. If one fails, the others are aborted.
    """
    if len(requests) == n == 1:
        call = await engine.submit(requests[0])
        async with contextlib.aclosing(call.chunks()) as chunks:
            async for chunk in chunks:
                yield 0, chunk
        return
    if n > 1 and len(requests) * n > MAX_CHOICES:
        raise BadRequest(f"'n' times the number of prompts may be at most {MAX_CHOICES}")
    if n > _MAX_CHOICES_WITH_FILES and requests[0].media:
        raise BadRequest(f"with files, 'n' may be at most {_MAX_CHOICES_WITH_FILES}")
    streams: dict[int, AsyncGenerator[Chunk]] = {}
    async with contextlib.AsyncExitStack() as cleanup:

        async def submit(index: int) -> None:
            call = await engine.submit(_choice(requests[index // n], index, index % n))
            cleanup.callback(call.abort)
            streams[index] = await cleanup.enter_async_context(contextlib.aclosing(call.chunks()))

        for index in range(0, len(requests) * n, n):
            await submit(index)
        # Once a prompt has given a token, its other choices find it in the prefix cache.
        opening = [(index, await anext(stream)) for index, stream in streams.items() if n > 1]
        for index in range(len(requests) * n):
            if index % n:
                await submit(index)
        for entry in opening:
            yield entry
        async with contextlib.aclosing(_merge(streams)) as merged:
            async for entry in merged:
                yield entry


def _choice(request: GenerateRequest, index: int, number: int) -> GenerateRequest:
    """A prompt's first choice is the reply that it would get alone."""
    options, seed = request.options, request.options.get("seed")
    if number and seed is not None:
        # Not seed + number, which would give neighbouring seeds most of their choices in common.
        digest = hashlib.blake2b(f"{seed}/{number}".encode(), digest_size=8).digest()
        options = options | {"seed": int.from_bytes(digest, signed=True)}
    request_id = request.request_id and f"{request.request_id}-{index}"
    return structs.replace(request, options=options, request_id=request_id)


async def _merge(streams: dict[int, AsyncGenerator[Chunk]]) -> AsyncGenerator[tuple[int, Chunk]]:
    # It is bounded so that a slow reader gets fewer and longer chunks.
    queue: asyncio.Queue[tuple[int, Chunk] | Exception | None] = asyncio.Queue(len(streams))

    async def read(index: int) -> None:
        try:
            async for chunk in streams[index]:
                await queue.put((index, chunk))
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    readers = [asyncio.create_task(read(index)) for index in streams]
    try:
        for _ in readers:
            while entry := await queue.get():
                if isinstance(entry, Exception):
                    raise entry
                yield entry
    finally:
        for reader in readers:
            reader.cancel()
        await asyncio.wait(readers)
