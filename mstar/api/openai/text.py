"""Plain completions of a raw prompt."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Any

from mstar.api.encoded import EncodedList
from mstar.api.fields import Json
from mstar.api.openai.choices import MAX_CHOICES
from mstar.api.openai.completion import Body, Completion, require_task
from mstar.api.options import parse_request
from mstar.config.strict import convert
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.protocol import Chunk, GenerateRequest, TokenLogprobs, Usage

# For a prompt's first token.
_UNSCORED = TokenLogprobs(math.nan, [])


class TextBody(Body, kw_only=True):
    # Text, token ids, or a list of either.
    prompt: str | list[Any]


class TextCompletion(Completion):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, engine: Engine, name: str, data: Any) -> None:
        require_task(engine, "completions")
        # The last position gives a token anyway, which is then left out of the reply.
        self._only_echoes = (
            isinstance(data, dict) and data.get("echo") is True and data.get("max_tokens") == 0
        )
        given = data | {"max_tokens": 1} if self._only_echoes else data
        body, options = parse_request(engine.model, given, TextBody)
        if options.get("tools"):
            raise BadRequest("'tools' need the chat template; use /v1/chat/completions")
        requests = [GenerateRequest(raw_prompt=p, options=options) for p in _prompts(body.prompt)]
        super().__init__(engine, name, body, requests)
        self._alternatives = options.get("logprobs")
        if body.echo and self._alternatives is not None:
            options.setdefault("prompt_logprobs", self._alternatives)

    def _chunks(self, streamed: bool) -> AsyncGenerator[tuple[int, Chunk]]:
        chunks = super()._chunks(streamed)
        return self._scored(chunks) if self._echo or self._alternatives is not None else chunks

    async def _scored(
        self, chunks: AsyncGenerator[tuple[int, Chunk]]
    ) -> AsyncGenerator[tuple[int, Chunk]]:
        """Gives each chunk the tokens that its `logprobs` list, and the first one's offset."""
        offsets: Counter[int] = Counter()
        async with contextlib.aclosing(chunks):
            async for index, chunk in chunks:
                if self._echo and self._alternatives is not None:
                    _add_echoed_tokens(chunk, 1 + self._alternatives)
                chunk.metadata["text_offset"] = offsets[index]
                if chunk.logprobs:
                    offsets[index] += sum(len(self._token_text(t)) for t in chunk.token_ids)
                yield index, chunk

    def _generate(self) -> AsyncGenerator[tuple[int, Chunk]]:
        return _without_output(super()._generate()) if self._only_echoes else super()._generate()

    def _echo_of(self, request: GenerateRequest) -> str:
        prompt, tokenizer = request.raw_prompt or "", self._engine.model.tokenizer
        return prompt if isinstance(prompt, str) else tokenizer.decode(prompt, special=True)

    def _add_prompt_logprobs(self, whole: Json, by_choice: list[EncodedList]) -> None:
        for choice, entries in zip(whole["choices"], by_choice, strict=True):
            choice["prompt_logprobs"] = entries

    def _event_content(self, index: int, chunk: Chunk, first: bool) -> Json:
        return {"text": chunk.text}

    def _logprobs(self, chunk: Chunk) -> Json:
        texts = [self._token_text(token) for token in chunk.token_ids]
        offsets = itertools.accumulate(map(len, texts[:-1]), initial=chunk.metadata["text_offset"])
        return {
            "tokens": texts,
            "token_logprobs": [None if e is _UNSCORED else e.chosen for e in chunk.logprobs],
            "top_logprobs": list(map(self._top, chunk.token_ids, chunk.logprobs)),
            "text_offset": list(offsets),
        }

    def _top(self, chosen: int, entry: TokenLogprobs) -> Json | None:
        """Of tokens with the same text, the likeliest has the entry."""
        if entry is _UNSCORED:
            return None
        top: Json = {}
        for token, logprob in [*entry.top, (chosen, entry.chosen)]:
            top.setdefault(self._token_text(token), logprob)
        return top


def _add_echoed_tokens(chunk: Chunk, most: int) -> None:
    """Those of the prompt, and the end token: evaluators take the last entry to be generated."""
    if ids := chunk.metadata.get("prompt_token_ids"):
        chunk.token_ids = ids
        for position in chunk.metadata["prompt_logprobs"]:
            found = [(int(token), entry["logprob"]) for token, entry in (position or {}).items()]
            top = sorted(found[:most], key=lambda pair: -pair[1])
            chunk.logprobs.append(TokenLogprobs(found[0][1], top) if found else _UNSCORED)
    elif chunk.stop_logprobs and chunk.stop_token is not None:
        chunk.token_ids.append(chunk.stop_token)
        chunk.logprobs.append(chunk.stop_logprobs)


async def _without_output(
    chunks: AsyncGenerator[tuple[int, Chunk]],
) -> AsyncGenerator[tuple[int, Chunk]]:
    async with contextlib.aclosing(chunks):
        async for index, chunk in chunks:
            if chunk.usage:
                usage = Usage(chunk.usage.prompt_tokens)
                yield index, Chunk("text", finish_reason="length", usage=usage)
            elif "prompt_logprobs" in chunk.metadata:
                yield index, chunk


def _prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    if not prompt or isinstance(prompt[0], int):
        return [convert(prompt, list[int], BadRequest, "prompt")]
    if len(prompt) > MAX_CHOICES:
        raise BadRequest(f"a request may have {MAX_CHOICES} prompts, not {len(prompt)}")
    return convert(prompt, list[str | list[int]], BadRequest, "prompt")
