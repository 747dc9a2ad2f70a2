"""Compiles grammars, in a child process to validate them and in the workers to follow them."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import weakref
from concurrent.futures import Future
from typing import TYPE_CHECKING

from mstar.errors import BadRequest, RequestError
from mstar.processing.checkpoint import Checkpoint
from mstar.processing.grammar_validator import (
    STACK_BYTES,
    GrammarValidator,
    index_tokens,
    start_matcher,
)
from mstar.processing.tokenizer_loader import LoadedTokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_BYTES = 128 * 1024
_CACHE_SIZE = 32
_STARTING_THREAD = threading.Lock()


class GrammarCompiler:
    """For one checkpoint's tokens. Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, end_tokens: list[int]) -> None:
        tokenizer = LoadedTokenizer(checkpoint)
        # A config may name a row of the embedding's padding.
        end_tokens = [token for token in end_tokens if token < tokenizer.settings.vocab_size]
        self._path = tokenizer.path
        self._end_tokens = end_tokens
        self._validator = GrammarValidator(self._path, end_tokens)
        self._find_error = functools.lru_cache(_CACHE_SIZE)(self._validator.find_error)
        # For checked grammars. The matcher is at the start, and shared: follow a `deep_copy`.
        self.compile = functools.lru_cache(_CACHE_SIZE)(self._start_compiling)
        # However many others push it out of that cache, one that a call holds is compiled once.
        self._held = weakref.WeakValueDictionary[str, "Future[LLMatcher]"]()

    def warm_up(self) -> None:
        """Indexing the tokens holds the GIL for a long moment, so it is best done at the start."""
        with contextlib.suppress(BadRequest):
            _ = self.tokens

    @functools.cached_property
    def tokens(self) -> LLTokenizer:
        try:
            return index_tokens(self._path, self._end_tokens)
        except (ImportError, ValueError) as error:
            raise BadRequest(f"this checkpoint's output cannot be constrained: {error}") from None

    def check(self, grammar: str) -> None:
        """Raise `BadRequest` unless workers can take the grammar."""
        check_size(len(grammar))
        if error := self.find_error(grammar):
            raise explain(error)

    def find_error(self, grammar: str) -> str | None:
        try:
            return self._find_error(grammar)
        except OSError as error:
            raise RequestError(f"the JSON schemas could not be checked: {error}", 503) from None

    def _start_compiling(self, grammar: str) -> Future[LLMatcher]:
        if held := self._held.get(grammar):
            return held
        future: Future[LLMatcher] = Future()

        def run(tokens: LLTokenizer) -> None:
            try:
                future.set_result(start_matcher(tokens, grammar))
            except BaseException as error:
                # A panic in Rust is no `Exception`, and should fail only this request.
                future.set_exception(BadRequest(f"the JSON schemas cannot be compiled: {error}"))

        thread = threading.Thread(target=run, args=(self.tokens,), daemon=True)
        with _STARTING_THREAD:
            usual = threading.stack_size(STACK_BYTES)
            try:
                thread.start()
            finally:
                threading.stack_size(usual)
        self._held[grammar] = future
        return future


def check_size(size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise BadRequest(
            f"the schemas and grammars together are over {MAX_GRAMMAR_BYTES >> 10} KiB"
        )


def explain(error: str) -> BadRequest:
    # Numbered lines quote a grammar that the client never saw.
    reason = re.split(r"\n *\d+ \| ", error.replace("<non-verbose/>", ""))[0]
    reason = " ".join(re.sub(r"^at \d+\(\d+\): ", "", reason).split())
    reason = "nothing matches it" if reason == "NoExtensionBias" else reason
    return BadRequest(
        f"the schema, regex or grammar of the reply or of a tool is unusable: {reason:.300}"
    )
