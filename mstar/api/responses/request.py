"""A request's body to that of a chat completion."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from mstar.api.fields import Json, given_fields
from mstar.api.foreign_fields import function_tool
from mstar.api.openai.completion import StreamOptions
from mstar.api.options import parse_request, set_option
from mstar.api.responses.items import Items, to_chat_messages
from mstar.config.strict import convert
from mstar.errors import BadRequest
from mstar.graph import Model

STATELESS = "this server stores no responses"
_WHOLE_INPUT = f"{STATELESS}; send the whole conversation as 'input'"
_REFUSED = {
    "previous_response_id": _WHOLE_INPUT,
    "conversation": _WHOLE_INPUT,
    "prompt": "this server stores no prompts; send 'instructions' and 'input'",
    "background": f"{STATELESS}; wait for the reply, or stream it",
    "background_options": f"{STATELESS}; wait for the reply, or stream it",
    "context_management": "this server does not compact a conversation; shorten 'input'",
    "image": "this server does not compress pictures; set their 'detail'",
}
_LOGPROBS = "message.output_text.logprobs"
# Of a function tool. They concern tools that only OpenAI's servers run, such as its tool search.
_TOOL_LABELS = ("type", "async", "allowed_callers", "defer_loading", "output_schema")


class _Text(Struct):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class _Reasoning(Struct):
    effort: str | None = None
    # Hints.
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None
    mode: str | None = None
    experimental: Any = None


class _AllowedTools(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=128)]


class _NamedTool(Struct, tag="function"):
    name: str


class ResponsesBody(Struct, kw_only=True):
    model: str = ""
    input: str | Items
    instructions: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=128)] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | _NamedTool | _AllowedTools = "auto"
    text: _Text = field(default_factory=_Text)
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    # Its other entries ask for the results of tools that this server does not have.
    include: list[str] = field(default_factory=list)
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    # It limits only the tools that a server runs itself.
    max_tool_calls: int | None = None
    # The reply repeats it.
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def unused_hints(self) -> Json:
        reasoning = self.reasoning
        return {
            "truncation": self.truncation == "auto",
            "reasoning.summary": reasoning.summary or reasoning.generate_summary,
            "reasoning.context": reasoning.context not in (None, "auto"),
            "reasoning.mode": reasoning.mode not in (None, "standard"),
            "reasoning.experimental": reasoning.experimental,
        }


def to_chat(model: Model, data: Any) -> tuple[ResponsesBody, Json]:
    """The parsed body, and the chat body that gives its reply."""
    fields = given_fields(data)
    for name, reason in _REFUSED.items():
        if fields.pop(name, None):
            raise BadRequest(f"{name!r} is not supported: {reason}")
    body, chat = parse_request(model, fields, ResponsesBody)
    chat |= {
        "model": body.model,
        "messages": to_chat_messages(body.instructions, body.input),
        "stream_options": {"include_usage": True},
        "tools": [_chat_tool(tool) for tool in body.tools] or None,
        "tool_choice": _chat_tool_choice(body),
        "verbosity": body.text.verbosity,
    }
    if _LOGPROBS in body.include or body.top_logprobs:
        chat |= {"logprobs": True, "top_logprobs": body.top_logprobs}
    if body.text.format:
        set_option(chat, "response_format", _chat_format(body.text.format), "text.format")
    if body.reasoning.effort:
        set_option(chat, "reasoning_effort", body.reasoning.effort, "reasoning.effort")
    return body, chat


def _chat_tool(tool: Json) -> Json:
    given = function_tool(given_fields(tool))
    function = {name: value for name, value in given.items() if name not in _TOOL_LABELS}
    return {"type": "function", "function": function}


def _chat_tool_choice(body: ResponsesBody) -> Json | str | None:
    match body.tool_choice:
        case _NamedTool(name):
            return {"type": "function", "function": {"name": name}}
        case _AllowedTools(mode, tools):
            allowed = {"mode": mode, "tools": [_chat_tool(tool) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case "auto":
            return None
    return body.tool_choice


def _chat_format(given: Json) -> Json:
    rest = given_fields(given)
    kind = convert(rest.pop("type", None), str, BadRequest, "text.format.type")
    return {"type": kind, "json_schema": rest} if kind == "json_schema" else {"type": kind, **rest}
