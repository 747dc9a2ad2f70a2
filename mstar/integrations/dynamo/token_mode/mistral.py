"""Rewrites what newer Mistral checkpoints generate into forms that the frontend can parse.

Its `mistral` tool parser reads only a JSON list, and not `[TOOL_CALLS]name[ARGS]{...}`. Its
`mistral` reasoning parser runs only for a request with an effort, and then takes even a plain
answer for reasoning.
"""

from functools import cached_property

from mstar.graph import Model, TextModel
from mstar.processing.tool_format import ARGS, CALL_ID, TOOL_CALLS
from mstar.protocol import Chunk, TokenLogprobs

_REASONING = {"[THINK]": "<think>", "[/THINK]": "</think>"}
_CALLS = {TOOL_CALLS: TOOL_CALLS + '[{"name": "', CALL_ID: '", "id": "', ARGS: '", "arguments": '}


class MistralRewriter:
    """For one reply. The tokens of other models pass unchanged."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._has_calls = self._has_logprobs = False

    @cached_property
    def _texts(self) -> dict[int, str]:
        """By the token that each replaces."""
        if not isinstance(model := self._model, TextModel):
            return {}
        calls, reasoning, reserved = (
            model.call_format,
            model.reasoning_format,
            model.tokenizer.reserved,
        )
        texts = _CALLS if calls and calls.style == "mistral_args" else {}
        texts = texts | (_REASONING if reasoning and reasoning.opening in _REASONING else {})
        return {reserved[tag]: text for tag, text in texts.items() if tag in reserved}

    def rewrite(self, chunk: Chunk) -> None:
        if not self._texts:
            return
        runs = [self._replace(token) for token in chunk.token_ids]
        ends_calls = self._has_calls and chunk.finish_reason == "stop"
        ending = self._model.tokenizer.encode("}]") if ends_calls else []
        chunk.token_ids = [token for run in (*runs, ending) for token in run]
        self._has_logprobs |= bool(chunk.logprobs)
        if self._has_logprobs:
            # The frontend pairs these with the tokens. Those that we add were certain.
            entries, certain = [], [TokenLogprobs(0.0, [])]
            for entry, run in zip(chunk.logprobs, runs, strict=True):
                entries += [entry, *certain * (len(run) - 1)]
            chunk.logprobs = entries + certain * len(ending)

    def _replace(self, token: int) -> list[int]:
        if (text := self._texts.get(token)) == _CALLS[TOOL_CALLS]:
            text, self._has_calls = '}, {"name": "' if self._has_calls else text, True
        return self._model.tokenizer.encode(text) if text else [token]
