"""Tools, and chat templates that write their calls as published checkpoints do."""

import json

from mstar.graph import Checkpoint, write_toy_tokenizer
from tests.support.checkpoints import VOCAB

_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}CALL{% endfor %}{{ '\\n' }}{% endfor %}assistant:"
)
_NAME, _ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
TAGGED = _TEMPLATE.replace(
    "CALL", f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}\n</tool_call>'
)
BARE = _TEMPLATE.replace("CALL", f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}')
XML = _TEMPLATE.replace("CALL", f"<tool_call>\n<function={_NAME}></function>\n</tool_call>")
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


def closed(**properties):
    """The schema of an object with just these properties."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def tool(name, parameters=None, **rest):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **rest}}


PARAMETERS = {
    "weather": closed(city={"type": "string", "maxLength": 6}, unit={"enum": ["C", "F"]}),
    "roll": closed(sides={"type": "integer", "minimum": 2, "maximum": 20}),
}
TOOLS = [tool(name, parameters, strict=True) for name, parameters in PARAMETERS.items()]


def write_tokenizer(folder, template, markers=()):
    """`markers` become single tokens that show in the text, as Qwen's do."""
    checkpoint = Checkpoint(folder)
    write_toy_tokenizer(checkpoint, VOCAB, [*markers, "<|python_tag|>", "<|end|>"])
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] = token["content"] not in markers
    checkpoint.write("tokenizer.json", tokenizer)
    checkpoint.write("tokenizer_config.json", {"eos_token": "<|end|>", "chat_template": template})
    return checkpoint
