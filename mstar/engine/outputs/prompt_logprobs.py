"""Turns the workers' scores of a prompt into chunks, in the form of vLLM's `prompt_logprobs`."""

import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from mstar.graph import Tokenizer
from mstar.protocol import Chunk

# Tokens and their alternatives in one chunk. More would hold up the event loop.
_MAX_ENTRIES = 1024


class PromptLogprobs:
    """Each chunk's metadata has the next `prompt_token_ids`, and their `prompt_logprobs`."""

    def __init__(self, ids: list[int], alternatives: int, tokenizer: Tokenizer) -> None:
        self._ids, self._width, self._sent = ids, 1 + alternatives, 0
        self._text = functools.cache(lambda token: tokenizer.decode([token], special=True))

    def chunks(self, unread: deque[bytes]) -> Iterator[Chunk]:
        """Takes all the `PROMPT_SCORES` tables, including those that arrive meanwhile."""
        while unread:
            table = np.frombuffer(unread.popleft(), np.int32).reshape(-1, 2 * self._width)
            # Nothing comes before the first token, so it has no probability.
            entries: list[Any] = [] if self._sent else [None]
            most = _MAX_ENTRIES // self._width
            for start in range(0, len(table) or len(entries), most):
                rows = table[start : start + most]
                ids = self._ids[self._sent : self._sent + len(entries) + len(rows)]
                values = rows[:, self._width :].view(np.float32).tolist()
                ranked = rows[:, : self._width].tolist()
                entries += map(self._position, ids[len(entries) :], ranked, values)
                self._sent += len(ids)
                yield Chunk("text", metadata={"prompt_token_ids": ids, "prompt_logprobs": entries})
                entries = []

    def _position(self, token: int, ranked: list[int], values: list[float]) -> dict[str, Any]:
        """The prompt's token, and then the likeliest ones."""
        own_rank, *top = ranked
        found = zip([token, *top], values, [own_rank, *range(1, self._width)], strict=True)
        return {
            str(number): {"logprob": value, "rank": rank, "decoded_token": self._text(number)}
            for number, value, rank in found
        }
