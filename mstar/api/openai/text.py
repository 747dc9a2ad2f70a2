"""Plain completions of a raw prompt."""

from typing import Any

from mstar.api.fields import Json
from mstar.api.openai.choices import MAX_CHOICES
from mstar.api.openai.completion import Body, Completion, require_task
from mstar.api.options import parse_request
from mstar.config.strict import convert
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.protocol import Chunk, GenerateRequest


class TextBody(Body, kw_only=True):
    # Text, token ids, or a list of either.
    prompt: str | list[Any]


class TextCompletion(Completion):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, engine: Engine, name: str, data: Any) -> None:
        require_task(engine, "completions")
        body, options = parse_request(engine.model, data, TextBody)
        if options.get("tools"):
            raise BadRequest("'tools' need the chat template; use /v1/chat/completions")
        requests = [GenerateRequest(raw_prompt=p, options=options) for p in _prompts(body.prompt)]
        super().__init__(engine, name, body, requests)

    def _event_content(self, index: int, chunk: Chunk, first: bool) -> Json:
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


def _prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    if not prompt or isinstance(prompt[0], int):
        return [convert(prompt, list[int], BadRequest, "prompt")]
    if len(prompt) > MAX_CHOICES:
        raise BadRequest(f"a request may have {MAX_CHOICES} prompts, not {len(prompt)}")
    return convert(prompt, list[str | list[int]], BadRequest, "prompt")
