"""Follows each constrained call through its grammar, without giving up the step of run-ahead.

What step N+1 may sample depends on the token of step N. The worker queues N+1's forward pass first,
and only then waits for that token, so the masks are worked out while the device is busy. The ranks
of a TP group sample the same tokens, and so each works out the same masks for itself.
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
from mstar.layers.staging import to_host, upload
from mstar.processing.grammar_compiler import GrammarCompiler, explain

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_MAX_THREADS = 8


@dataclass
class _SampledTokens:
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
    unseen: int | tuple[_SampledTokens, int] | None

    @cached_property
    def matcher(self) -> LLMatcher:
        return self.compiled.result().deep_copy()

    def take_unseen(self) -> int | None:
        token, self.unseen = self.unseen, None
        return token[0].values[token[1]] if isinstance(token, tuple) else token


@dataclass
class GrammarMask:
    """The logits processor of one step's rows with a grammar."""

    calls: list[_Call]
    # Per row, a bit for each token that may come next, in int32 words.
    allowed: np.ndarray
    # By row, why it cannot go on.
    errors: dict[int, Exception]

    def restrict(self, logits: Tensor, slots: Tensor) -> Tensor:
        [words] = upload([self.allowed], logits.device)
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        bits = (words.view(torch.uint8)[:, :, None] >> shifts) & 1
        return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def advance(self, slots: Tensor, tokens: Tensor) -> None:
        on_host = to_host(tokens)
        copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None
        sampled = _SampledTokens(on_host, copied)
        for place, call in enumerate(self.calls):
            call.unseen = sampled, place


class StructuredOutput(dict[int, _Call]):
    """The calls that have a grammar, by task."""

    def __init__(self, grammars: GrammarCompiler | None, vocab_size: int) -> None:
        self._grammars = grammars
        self._vocab_size = vocab_size
        if grammars:
            grammars.warm_up()

    def start(self, task: int, grammar: str, generated: list[int]) -> None:
        if not self._grammars:
            raise RequestError("only a TextModel with ChatOptions can follow a grammar")
        self[task] = _Call(self._grammars.compile(grammar), generated[0] if generated else None)

    def mask_for(self, tasks: list[int]) -> GrammarMask:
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
            row: explain(matcher.get_error())
            for row, matcher in enumerate(matchers)
            if matcher.is_error()
        }
        return GrammarMask(calls, np.pad(words, ((0, 0), (0, padding))), errors)

    @cached_property
    def _executor(self) -> LLExecutor:
        from llguidance import LLExecutor

        return LLExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
