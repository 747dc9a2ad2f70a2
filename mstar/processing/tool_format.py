"""How a checkpoint writes tool calls, which its chat template gives away."""

import contextlib
import re
from dataclasses import dataclass
from typing import Literal

from msgspec import structs

from mstar.config.documents import Unreadable, read_json
from mstar.errors import BadRequest
from mstar.processing.tokenizer import Tokenizer
from mstar.protocol import Message, ToolCall

NO_TOOLS = (
    "this checkpoint's chat template has no tool calls, or none in the format of Hermes, Qwen, "
    "Llama 3 or Mistral"
)
OPENING_TAG, CLOSING_TAG = "<tool_call>", "</tool_call>"
# A reply that begins so is a call. Llama 3 often repeats the form in which it saw the tools.
BARE_OPENINGS = ('{"name": "', '{"type": "function"')
TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
# Mistral's templates refuse a call whose id has another length.
MISTRAL_ID_LENGTH = 9
VALUE_END, FUNCTION_END = "\n</parameter>\n", "</function>"

Style = Literal["hermes", "llama3", "qwen_xml", "mistral_list", "mistral_args"]

_PROBE_TOOL = {
    "name": "probe",
    "description": "Probes the template.",
    "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": ""}}},
}
_PROBE_CHAT = [
    Message("user", ["Go."]),
    Message("assistant", [], [ToolCall("probe0000", "probe", '{"x": 1}')]),
    Message("tool", ["Done."], tool_call_id="probe0000"),
]
_PROBE_JSON = r'\{"name": "probe", "arguments": \{"x": 1\}'
_PROBE_XML = r"<function=probe>\n<parameter=x>\n1\n</parameter>\n</function>"
_STYLES: dict[Style, str] = {
    "hermes": rf"<tool_call>(\s*){_PROBE_JSON}\}}(\s*)</tool_call>",
    "qwen_xml": rf"<tool_call>(\s*){_PROBE_XML}(\s*)</tool_call>",
    "mistral_list": rf"\[TOOL_CALLS\]( ?)\[{_PROBE_JSON}",
    "mistral_args": r'\[TOOL_CALLS\]probe(?:\[CALL_ID\]probe0000)?\[ARGS\]\{"x": 1\}',
    "llama3": r'\{"name": "probe", "parameters": \{"x": 1\}\}',
}


@dataclass(frozen=True)
class CallFormat:
    """Calls may follow text and each other, except that a call of Llama 3 is the whole reply."""

    style: Style
    # The white space inside each tag.
    after_opening: str = ""
    before_closing: str = ""

    @property
    def is_mistral(self) -> bool:
        return self.style.startswith("mistral")

    @property
    def tags(self) -> tuple[str, ...]:
        """The first one opens a call."""
        if self.style == "llama3":
            return ()
        return (TOOL_CALLS, CALL_ID, ARGS) if self.is_mistral else (OPENING_TAG, CLOSING_TAG)

    def heads(self, name: str) -> list[str]:
        """The forms of the call's own text, up to where its arguments begin."""
        match self.style:
            case "llama3":
                rest = f'"name": "{name}", "parameters": '
                return [f"{{{rest}", f'{{"type": "function", {rest}']
            case "qwen_xml":
                return [f"<function={name}>\n"]
            case "mistral_args":
                return [name + ARGS, name + CALL_ID]
        return [f'{{"name": "{name}", "arguments": ']

    def openings(self, is_first: bool) -> list[str]:
        """What comes before a head."""
        if self.style == "mistral_list":
            # SentencePiece drops the space if no text came before it.
            return [f"{TOOL_CALLS}[", f"{TOOL_CALLS} ["] if is_first else [", "]
        return [self.tags[0] + self.after_opening if self.tags else ""]

    def for_template(self, message: Message) -> Message:
        """With its calls in a form that this format's templates take."""
        calls, answered = message.tool_calls, message.tool_call_id
        if self.is_mistral:
            calls = [structs.replace(call, id=_short_id(call.id)) for call in calls]
            answered = None if answered is None else _short_id(answered)
        elif self.style == "qwen_xml":
            calls = [structs.replace(call, arguments=_closed(call.arguments)) for call in calls]
        return structs.replace(message, tool_calls=calls, tool_call_id=answered)


def find_call_format(tokenizer: Tokenizer, typed_parts: bool) -> CallFormat | None:
    """Has the template write a call."""
    tools = [{"type": "function", "function": _PROBE_TOOL}]
    try:
        text = tokenizer.render_chat(_PROBE_CHAT, typed_parts=typed_parts, tools=tools)
    except BadRequest:
        return None
    if str(_PROBE_TOOL["description"]) in text:
        for style, pattern in _STYLES.items():
            if found := re.search(pattern, text):
                return CallFormat(style, *found.groups())
    return None


def _short_id(given: str) -> str:
    padded = "0" * MISTRAL_ID_LENGTH + given.replace("_", "").replace("-", "")
    return padded[-MISTRAL_ID_LENGTH:]


def _closed(arguments: str) -> str:
    """These templates walk over the arguments, so those that were cut short must be an object."""
    for ending in ("", "}", '"}'):
        with contextlib.suppress(Unreadable):
            read_json(arguments + ending, dict)
            return arguments + ending
    return arguments
