"""One response, whole or as events."""

import contextlib
import itertools
import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from mstar.api.errors import openai_error
from mstar.api.fields import Json
from mstar.api.hints import ignore_hints
from mstar.api.openai.completion import require_task
from mstar.api.openai.spoken_chat import chat_completion
from mstar.api.responses.output import OutputWriter
from mstar.api.responses.request import to_chat
from mstar.engine import Engine
from mstar.errors import RequestError
from mstar.telemetry.scope import current_request_id


class ModelResponse:
    """One request, checked and ready. Await `whole` or iterate over `events`."""

    def __init__(self, engine: Engine, name: str, data: Any) -> None:
        require_task(engine, "chat")
        body, chat = to_chat(engine.model, data)
        self._chat = chat_completion(engine, name, chat)
        ignore_hints(engine, body.unused_hints)
        self.stream = body.stream
        self._output = OutputWriter()
        self._response: Json = {
            "id": f"resp_{current_request_id()}",
            "object": "response",
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage", "previous_response_id"]),
            **{name: chat.get(name) for name in ("max_output_tokens", "temperature", "top_p")},
            "instructions": body.instructions or None,
            "metadata": body.metadata,
            "parallel_tool_calls": chat.get("parallel_tool_calls", True),
            "reasoning": {"effort": chat.get("reasoning_effort"), "summary": None},
            "store": False,
            "text": {"format": body.text.format or {"type": "text"}},
            "tool_choice": msgspec.to_builtins(body.tool_choice),
            "tools": body.tools,
            "truncation": "disabled",
        }

    async def whole(self) -> Json:
        async with contextlib.aclosing(self._events()) as events:
            async for _ in events:
                pass
        return self._response

    async def events(self) -> AsyncGenerator[Json]:
        """Raises only before the first event. A later failure is an event itself."""
        numbers = itertools.count()
        try:
            async with contextlib.aclosing(self._events()) as events:
                async for event in events:
                    yield event | {"sequence_number": next(numbers)}
        except RequestError as error:
            if "model" not in self._response:
                raise
            fault = {"code": "server_error", "message": str(error)}
            # Clients look for the cause either in the event itself or under "error".
            stated = {"type": "error", **fault, "param": None, **openai_error(error)}
            for event in (stated, self._change("failed", error=fault)):
                yield event | {"sequence_number": next(numbers)}

    async def _events(self) -> AsyncGenerator[Json]:
        finish_reason = usage = None
        async with contextlib.aclosing(self._chat.events()) as chunks:
            async for chunk in chunks:
                if "model" not in self._response:
                    self._response |= {"model": chunk["model"], "created_at": chunk["created"]}
                    yield self._change("in_progress") | {"type": "response.created"}
                    yield self._change("in_progress")
                usage = chunk.get("usage")
                for choice in chunk["choices"]:
                    finish_reason = choice["finish_reason"]
                    for event in self._output.write(choice):
                        yield event
        assert usage
        is_cut = finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        for event in self._output.finish(status):
            yield event
        yield self._change(
            status,
            usage=_usage(usage),
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            completed_at=None if is_cut else int(time.time()),
        )

    def _change(self, status: str, **fields: Any) -> Json:
        """The event for it. Earlier events keep their own copy of the response."""
        changes = {"status": status, "output": [*self._output.items], **fields}
        self._response = self._response | changes
        return {"type": f"response.{status}", "response": self._response}


def _usage(chat: Json) -> Json:
    cached = {"cached_tokens": 0, "cache_write_tokens": 0} | chat.get("prompt_tokens_details", {})
    return {
        "input_tokens": chat["prompt_tokens"],
        "input_tokens_details": cached,
        "output_tokens": chat["completion_tokens"],
        "output_tokens_details": chat.get("completion_tokens_details", {"reasoning_tokens": 0}),
        "total_tokens": chat["total_tokens"],
    }
