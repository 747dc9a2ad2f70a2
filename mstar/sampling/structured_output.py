"""Follows each constrained call through its grammar, without giving up the step of run-ahead.

What step N+1 may draw depends on the token of step N. The worker queues N+1's forward pass first,
and only then waits for that token, so the masks are worked out while the device is busy. Ranks in
lockstep draw the same tokens, and so each works out the same masks for itself.
"""

from __future__ import annotations

import os
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from mstar.errors import RequestError
from mstar.layers.staging import to_host
from mstar.processing.grammar_compiler import Grammars, explain

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_MAX_THREADS = 8


@dataclass
class _Drawn:
    """One step's tokens on their way to the host."""

    tokens: Tensor
    copied: torch.cuda.Event | None

    @cached_property
    def values(self) -> list[int]:
        if self.copied:
            self.copied.synchronize()
        return self.tokens.tolist()


@dataclass
class _Call:
    # Done, except on a follower, where it compiles beside the prompt's forward pass.
    compiled: Future[LLMatcher]
    # The token that the matcher has yet to see: known, or at a place in a step.
    unseen: int | tuple[_Drawn, int] | None

    @cached_property
    def matcher(self) -> LLMatcher:
        return self.compiled.result().deep_copy()

    def take_unseen(self) -> int | None:
        token, self.unseen = self.unseen, None
        if not isinstance(token, tuple):
            return token
        # A row that drew no token is about to fail.
        return drawn if (drawn := token[0].values[token[1]]) >= 0 else None


class StructuredOutput(dict[int, _Call]):
    """The calls that have a grammar, by task."""

    def __init__(self, grammars: Grammars | None, vocab_size: int) -> None:
        self._grammars = grammars
        self._vocab_size = vocab_size
        if grammars:
            grammars.warm_up()

    def start(self, task: int, grammar: str, generated: list[int]) -> None:
        if not self._grammars:
            raise RequestError("only a TextModel with ChatOptions can follow a grammar")
        self[task] = _Call(self._grammars.compile(grammar), generated[0] if generated else None)

    def forget(self, task: int) -> None:
        self.pop(task, None)

    def allowed(self, tasks: list[int]) -> tuple[np.ndarray, dict[int, Exception]]:
        """Per task, a bit for each token that may come next; and the tasks that cannot go on."""
        from llguidance.numpy import fill_next_token_bitmask_par

        assert self._grammars
        calls = [self[task] for task in tasks]
        matchers = [call.matcher for call in calls]
        unseen = [(c.matcher, token) for c in calls if (token := c.take_unseen()) is not None]
        if unseen:
            self._executor.consume_token_par(unseen)
        words = np.zeros((len(tasks), -(-self._grammars.tokens.vocab_size // 32)), np.int32)
        fill_next_token_bitmask_par(self._executor, [(m, i) for i, m in enumerate(matchers)], words)
        # A model's table of tokens is often padded beyond its tokenizer's.
        padding = max(0, -(-self._vocab_size // 32) - words.shape[1])
        errors: dict[int, Exception] = {
            task: explain(matcher.get_error())
            for task, matcher in zip(tasks, matchers, strict=True)
            if matcher.is_error()
        }
        return np.pad(words, ((0, 0), (0, padding))), errors

    def record(self, tasks: list[int], tokens: Tensor) -> None:
        on_host = to_host(tokens)
        copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None
        drawn = _Drawn(on_host, copied)
        for place, task in enumerate(tasks):
            self[task].unseen = drawn, place

    @cached_property
    def _executor(self) -> LLExecutor:
        from llguidance import LLExecutor

        return LLExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
