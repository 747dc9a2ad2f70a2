"""Compiles grammars, in the conductor to check them and in the workers to follow them."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from mstar.errors import BadRequest
from mstar.graph.checkpoint import Checkpoint

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MAX_GRAMMAR_BYTES = 128 * 1024
# A worker's step may have to wait for a new grammar. Usual ones take milliseconds.
_MAX_CPU_SECONDS = 0.5
# The compiler recurses along `$ref`s, and a long chain would overflow a usual stack and end the
# process. This is several times what a grammar of the largest size can use.
_STACK_BYTES = 256 * 2**20
_REMEMBERED = 32
_STARTING_THREAD = threading.Lock()


class Compiled(NamedTuple):
    # At the grammar's start, and shared: follow a `deep_copy`.
    matcher: LLMatcher
    cpu_seconds: float


class Grammars:
    """For one checkpoint's tokens. Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, end_tokens: list[int]) -> None:
        self._path = checkpoint.folder / "tokenizer.json"
        self._end_tokens = end_tokens
        self.compile = functools.lru_cache(_REMEMBERED)(self._start_compiling)

    def warm_up(self) -> None:
        """Indexing the tokens holds the GIL for a long moment, so it is best done at the start."""
        with contextlib.suppress(BadRequest):
            _ = self.tokens

    @functools.cached_property
    def tokens(self) -> LLTokenizer:
        try:
            # Imported late, so that all else works on a host without it.
            from llguidance import LLTokenizer

            return LLTokenizer(str(self._path), eos_token=self._end_tokens)
        except (ImportError, ValueError) as error:
            raise BadRequest(f"this checkpoint's output cannot be constrained: {error}") from None

    def check(self, grammar: str) -> None:
        """Raise `BadRequest` unless workers can take the grammar."""
        if len(grammar) > _MAX_GRAMMAR_BYTES:
            raise BadRequest(f"the JSON schemas together are over {_MAX_GRAMMAR_BYTES >> 10} KiB")
        matcher, seconds = self.compile(grammar).result()
        if matcher.is_error():
            raise explain(matcher)
        if seconds > _MAX_CPU_SECONDS:
            raise BadRequest(f"the JSON schemas take over {_MAX_CPU_SECONDS} s to compile")

    def _start_compiling(self, grammar: str) -> Future[Compiled]:
        future: Future[Compiled] = Future()
        thread = threading.Thread(
            target=self._compile, args=(self.tokens, grammar, future), daemon=True
        )
        with _STARTING_THREAD:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                thread.start()
            finally:
                threading.stack_size(usual)
        return future

    @staticmethod
    def _compile(tokens: LLTokenizer, grammar: str, future: Future[Compiled]) -> None:
        from llguidance import LLMatcher, LLParserLimits

        try:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(tokens, grammar, log_level=0, limits=limits)
            # Some faults show only in the first mask.
            matcher.compute_bitmask()
            future.set_result(Compiled(matcher, time.thread_time()))
        except BaseException as error:
            # A panic in Rust is no `Exception`, and should fail only this request.
            future.set_exception(BadRequest(f"the JSON schemas cannot be compiled: {error}"))


def explain(matcher: LLMatcher) -> BadRequest:
    # Numbered lines quote a grammar that the client never saw.
    reason = re.split(r"\n\s*\d+ \| ", matcher.get_error().replace("<non-verbose/>", ""))[0]
    reason = " ".join(re.sub(r"^at \d+\(\d+\): ", "", reason).split())
    reason = "nothing matches it" if reason == "NoExtensionBias" else reason
    return BadRequest(f"the JSON schema of response_format or of a tool is unusable: {reason:.300}")
