"""Chat completions."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from mstar.api.fields import Json
from mstar.api.openai.completion import Body, Completion, require_task
from mstar.api.openai.messages import ChatMessage, to_messages
from mstar.api.options import parse_request
from mstar.api.parsers.tool_calls import CallReader
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.graph import TextModel
from mstar.protocol import Chunk, GenerateRequest

_MAX_PARTS = 8192


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    modalities: Annotated[list[Literal["text", "audio"]], Meta(min_length=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    include_reasoning: bool = True


class ChatCompletion(Completion):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"
    body_type: ClassVar[type[ChatBody]] = ChatBody

    def __init__(self, engine: Engine, name: str, data: Any) -> None:
        require_task(engine, "chat")
        _check_size(data)
        if self.body_type is ChatBody and isinstance(data, dict) and data.get("audio") is not None:
            raise BadRequest("'audio' needs \"audio\" among the 'modalities'")
        body, options = parse_request(engine.model, data, self.body_type)
        if body.logprobs:
            options["logprobs"] = body.top_logprobs
        elif body.top_logprobs:
            raise BadRequest("top_logprobs needs 'logprobs': true")
        if options.get("timestamps"):
            raise BadRequest("a chat reply has no place for timestamps")
        outputs = self._choose_outputs(engine, body, options)
        self.request = GenerateRequest(
            messages=to_messages(body.messages), output_modalities=outputs, options=options
        )
        super().__init__(engine, name, body, [self.request])
        self._readers: dict[int, CallReader] = {}
        self._include_reasoning = body.include_reasoning
        self._tools = None if options.get("tool_choice") == "none" else options.get("tools")

    def _choose_outputs(self, engine: Engine, body: Any, options: Json) -> list[str]:
        return ["text"]

    def _whole_content(self, index: int, reply: Chunk) -> Json:
        choice = super()._whole_content(index, reply)
        message = choice.pop("delta") | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
        return choice | {"message": message}

    def _event_content(self, index: int, chunk: Chunk, first: bool) -> Json:
        delta: Json = {"role": "assistant"} if first else {}
        delta["content"] = chunk.text
        if chunk.reasoning:
            delta["content"] = chunk.text or None
            if self._include_reasoning:
                # vLLM's name, and the one that it had before, which many clients still read.
                delta["reasoning"] = delta["reasoning_content"] = chunk.reasoning
        if not self._tools:
            return {"delta": delta}
        if first:
            # A reply has begun, so the engine has accepted the tools.
            model = self._engine.model
            assert isinstance(model, TextModel)
            assert model.call_format
            functions = [tool["function"] for tool in self._tools]
            tools = {function["name"]: function.get("parameters") for function in functions}
            self._readers[index] = CallReader(model.call_format, tools)
        reader = self._readers[index]
        content, calls = reader.push(chunk.text, last=bool(chunk.finish_reason))
        delta["content"] = content or (None if calls or chunk.reasoning else "")
        if calls:
            delta["tool_calls"] = calls
        if chunk.finish_reason == "stop" and reader.has_whole_calls:
            return {"delta": delta, "finish_reason": "tool_calls"}
        return {"delta": delta}

    def _logprobs(self, chunk: Chunk) -> Json:
        content = [
            self._entry(token, entry.chosen)
            | {"top_logprobs": [self._entry(*alternative) for alternative in entry.top]}
            for token, entry in zip(chunk.token_ids, chunk.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._token_text(token)
        # A token that is only part of a character has no text to take bytes from.
        raw = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": logprob, "bytes": raw}


def _check_size(data: Any) -> None:
    """Before the parts are checked one by one, which would hold up the event loop."""
    messages = data.get("messages") if isinstance(data, dict) else None
    if isinstance(messages, list):
        turns = [message for message in messages[:_MAX_PARTS] if isinstance(message, dict)]
        contents = (turn.get(key) for turn in turns for key in ("content", "tool_calls"))
        if len(messages) + sum(len(c) for c in contents if isinstance(c, list)) > _MAX_PARTS:
            raise BadRequest(f"a chat may have {_MAX_PARTS} messages and parts together")
