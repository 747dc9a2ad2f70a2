"""Finds and renders a checkpoint's chat template."""

import re
from pathlib import Path
from typing import Any

import jinja2
from msgspec import Struct

from mstar.config.documents import Unreadable, read_json
from mstar.errors import BadRequest, ConfigError
from mstar.processing.checkpoint import Checkpoint
from mstar.protocol import Message, ToolCall

# What the renderer takes or gives. Llama's templates put `custom_tools` in the place of `tools`.
_RESERVED = re.compile(
    "messages|conversations|(custom_)?tools|chat_template|add_generation_prompt|tokenize|self"
    "|continue_final_message|return_assistant_tokens_mask|raise_exception|strftime_now"
    "|(bos|eos|unk|sep|pad|cls|mask)_token"
)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


class _TemplateFile(Struct):
    chat_template: str


def read_template(given: str) -> str:
    """The text of a `chat_template` setting, which is a file or else that text already."""
    try:
        path = Path(given).expanduser()
        text = path.read_text("utf-8-sig")
    except (OSError, RuntimeError, ValueError) as error:
        if "{{" in given or "{%" in given:
            return given
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"cannot read {given!r}: {cause}", "chat_template") from None
    if path.suffix == ".json":
        text = Checkpoint(path.parent).read(path.name, _TemplateFile).chat_template
    if "{{" not in text:
        raise ConfigError(f"{given} is not a Jinja template", "chat_template")
    return text


def processor_template(checkpoint: Checkpoint) -> str | None:
    """One that transformers' processors would prefer to the tokenizer's."""
    if checkpoint.has("chat_template.json"):
        return checkpoint.read("chat_template.json", _TemplateFile).chat_template
    if checkpoint.has("chat_template.jinja"):
        return None
    return checkpoint.read_optional("processor_config.json", dict).get("chat_template")


def is_reserved(name: str) -> bool:
    """Whether a variable is one that no client may set."""
    return bool(_RESERVED.fullmatch(name)) or name in jinja2.defaults.DEFAULT_NAMESPACE


def names_in(template: str) -> set[str]:
    """The variables that it reads, its own among them."""
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    names = environment.parse(_GENERATION_TAG.sub("", template)).find_all(jinja2.nodes.Name)
    return {name.name for name in names if name.ctx == "load"}


def render(
    template: str | dict[str, str] | None,
    turns: list[dict[str, Any]],
    tools: list[Any] | None,
    variables: dict[str, Any],
) -> str:
    """Whatever the template raises is passed on."""
    # Imported late: workers construct the model too, and need none of this.
    from transformers.utils.chat_template_utils import render_jinja_template

    if isinstance(template, dict):
        # A checkpoint with several templates keeps the one that knows of tools under this name.
        if "tool_use" in template and (tools or any("tool_calls" in turn for turn in turns)):
            template, tools = template["tool_use"], tools or []
        else:
            template = template.get("default")
    if template is None:
        raise BadRequest("this checkpoint has no chat template; send a raw prompt instead")
    variables = {"add_generation_prompt": True} | variables
    return render_jinja_template([turns], tools=tools, chat_template=template, **variables)[0][0]


def to_turn(message: Message, typed_parts: bool) -> dict[str, Any]:
    """A message in the form that templates take."""
    turn: dict[str, Any] = {"role": message.role, "content": _content(message, typed_parts)}
    for key in ("tool_call_id", "name", "reasoning_content"):
        if (value := getattr(message, key)) is not None:
            turn[key] = value
    if message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments(call)},
            }
            for call in message.tool_calls
        ]
    return turn


def _arguments(call: ToolCall) -> dict[str, Any] | str:
    """Those of a call that was cut short stay the text that the model wrote."""
    try:
        return read_json(call.arguments or "{}", dict[str, Any])
    except Unreadable:
        return call.arguments


def _content(message: Message, typed_parts: bool) -> str | list[dict[str, str]]:
    if not typed_parts:
        return "\n".join(part for part in message.parts if isinstance(part, str))
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": part.modality}
        for part in message.parts or [""]
    ]
