"""Text mode, where the frontend passes the OpenAI body on, and merges events into whole replies."""

import contextlib
from collections.abc import AsyncGenerator

from mstar.api.fields import Json, given_fields
from mstar.api.openai.completion import Completion
from mstar.api.openai.spoken_chat import SpokenChat, chat_completion
from mstar.api.openai.text import TextCompletion
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.integrations.dynamo.media import spoken_chat

# These are for the frontend, which also decides whether its client gets a stream.
_FRONTEND_FIELDS = ("nvext", "stream_options", "mm_processor_kwargs")


def text_chat(engine: Engine, name: str, request: Json) -> AsyncGenerator[Json]:
    task = chat_completion(engine, name, _body(request))
    _ask_for_usage(task, request)
    return spoken_chat(task, engine) if isinstance(task, SpokenChat) else _chat_events(task)


def text_completion(engine: Engine, name: str, request: Json) -> AsyncGenerator[Json]:
    task = TextCompletion(engine, name, _body(request))
    _ask_for_usage(task, request)
    return task.events()


def scheduling_fields(hints: Json) -> Json:
    """Dynamo's priority is more urgent the higher it is, and ours the lower."""
    priority = -(hints.get("priority") or 0)
    return given_fields(
        {"priority": priority or None, "cache_salt": hints.get("cache_salt") or None}
    )


def extra_fields(request: Json) -> Json:
    """Of the one field of a chat whose contents the frontend lets through unchecked."""
    return given_fields(request.get("mm_processor_kwargs") or {}, "mm_processor_kwargs")


def _body(request: Json) -> Json:
    """As the client sent it."""
    body = {key: value for key, value in request.items() if key not in _FRONTEND_FIELDS}
    extensions = request.get("nvext") or {}
    body |= scheduling_fields(extensions | (extensions.get("agent_hints") or {}))
    body |= given_fields({"max_thinking_tokens": extensions.get("max_thinking_tokens")})
    if variables := body.pop("chat_template_args", None):
        body["chat_template_kwargs"] = variables
    # The frontend drops stop_token_ids, but takes token ids as `stop`.
    if isinstance(stop := body.get("stop"), list) and stop and isinstance(stop[0], int):
        body["stop_token_ids"] = body.pop("stop")
    body |= extra_fields(request)
    if body.get("prompt_logprobs") is not None:
        raise BadRequest("in text mode Dynamo drops prompt_logprobs; use echo with logprobs")
    return body


def _ask_for_usage(task: Completion, request: Json) -> None:
    asks_for_usage = (request.get("stream_options") or {}).get("include_usage")
    task.include_usage = bool(asks_for_usage or not task.stream)


async def _chat_events(task: Completion) -> AsyncGenerator[Json]:
    async with contextlib.aclosing(task.events()) as events:
        async for event in events:
            for choice in event["choices"]:
                # To the frontend it is an alias of reasoning_content, and both would be an error.
                choice["delta"].pop("reasoning", None)
            yield event
