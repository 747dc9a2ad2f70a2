"""How a checkpoint writes tool calls, which its chat template gives away."""

import re
from dataclasses import dataclass

from mstar.errors import BadRequest
from mstar.processing.tokenizer import Tokenizer
from mstar.protocol import Message, ToolCall

NO_TOOLS = (
    "this checkpoint's chat template has no tool calls, or none in the format of Hermes and Qwen "
    "(JSON in <tool_call> tags) or of Llama 3 (bare JSON)"
)
OPENING_TAG, CLOSING_TAG = "<tool_call>", "</tool_call>"
# A reply that begins so is a call. Llama 3 often repeats the form in which it saw the tools.
BARE_OPENINGS = ('{"name": "', '{"type": "function"')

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
_TAGGED = re.compile(
    r'<tool_call>(\s*)\{"name": "probe", "arguments": \{"x": 1\}\}(\s*)</tool_call>'
)
_BARE = '{"name": "probe", "parameters": {"x": 1}}'


@dataclass(frozen=True)
class CallFormat:
    """Tagged calls may follow text and each other. A bare call is the whole reply."""

    tagged: bool
    # The white space inside each tag.
    after_opening: str = ""
    before_closing: str = ""

    def heads(self, name: str) -> list[str]:
        """The forms of the call's JSON, up to where its arguments begin."""
        if self.tagged:
            return [f'{{"name": "{name}", "arguments": ']
        rest = f'"name": "{name}", "parameters": '
        return [f"{{{rest}", f'{{"type": "function", {rest}']

    @property
    def opening(self) -> str:
        return OPENING_TAG + self.after_opening if self.tagged else ""


def find_call_format(tokenizer: Tokenizer, typed_parts: bool) -> CallFormat | None:
    """Has the template write a call, and looks at what a client would get of it."""
    tools = [{"type": "function", "function": _PROBE_TOOL}]
    try:
        text = tokenizer.render_chat(_PROBE_CHAT, typed_parts=typed_parts, tools=tools)
    except BadRequest:
        return None
    text = tokenizer.decode(tokenizer.encode(text))
    if str(_PROBE_TOOL["description"]) not in text:
        return None
    if tagged := _TAGGED.search(text):
        return CallFormat(True, *tagged.groups())
    return CallFormat(False) if _BARE in text else None
