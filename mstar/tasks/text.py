"""Plain completions of a raw prompt."""

from typing import Any

from mstar.engine import Engine
from mstar.protocol import Chunk, GenerateRequest
from mstar.tasks.completion import Body, Completion, Json, require_task, split_body


class TextBody(Body, kw_only=True):
    prompt: str | list[int]


class TextCompletion(Completion):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, engine: Engine, name: str, data: Any) -> None:
        require_task(engine, "completions")
        body, options = split_body(engine, data, TextBody)
        super().__init__(
            engine, name, body, GenerateRequest(raw_prompt=body.prompt, options=options)
        )

    def _whole_content(self, reply: Chunk) -> Json:
        return {"text": reply.text}

    def _event_content(self, chunk: Chunk, first: bool) -> Json:
        return {"text": chunk.text}

    def _logprobs(self, chunk: Chunk) -> Json:
        return {
            "tokens": [self._token_text(token) for token in chunk.token_ids],
            "token_logprobs": [entry.chosen for entry in chunk.logprobs],
            "top_logprobs": [
                {self._token_text(token): logprob for token, logprob in entry.top}
                for entry in chunk.logprobs
            ],
        }
