"""Tools, and chat templates that write their calls as published checkpoints do."""

import itertools
import json

from mstar.config.strict import convert
from mstar.errors import BadRequest
from mstar.graph import ChatOptions, Checkpoint, Tokenizer, write_toy_tokenizer
from mstar.graph.grammar.reply import after_reasoning, checked_grammar
from mstar.processing.grammar_compiler import GrammarCompiler
from mstar.processing.tool_format import find_call_format
from tests.support.checkpoints import END_TOKEN, VOCAB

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
_PARAMETERS = (
    "{% for key, value in call.function.arguments | items %}"
    "{{ '<parameter=' ~ key ~ '>\\n' ~ value ~ '\\n</parameter>\\n' }}{% endfor %}"
)
XML = _TEMPLATE.replace(
    "CALL", f"<tool_call>\n<function={_NAME}>\n{_PARAMETERS}</function>\n</tool_call>"
)
_ID = "{{ call.id if call.id | length == 9 else raise_exception('An id has nine characters.') }}"
MISTRAL_LIST = _TEMPLATE.replace(
    "CALL", f'[TOOL_CALLS] [{{"name": "{_NAME}", "arguments": {_ARGUMENTS}, "id": "{_ID}"}}]'
)
MISTRAL_ARGS = _TEMPLATE.replace("CALL", f"[TOOL_CALLS]{_NAME}[CALL_ID]{_ID}[ARGS]{_ARGUMENTS}")
MISTRAL_TOKENS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]")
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


def write_tokenizer(folder, template, markers=(), special=()):
    """`markers` become single tokens that show in the text, as Qwen's do."""
    checkpoint = Checkpoint(folder)
    write_toy_tokenizer(checkpoint, VOCAB, [*special, *markers, "<|python_tag|>", "<|end|>"])
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] = token["content"] not in markers
    checkpoint.write("tokenizer.json", tokenizer)
    checkpoint.write("tokenizer_config.json", {"eos_token": "<|end|>", "chat_template": template})
    return checkpoint


class Judge:
    """Says which replies a request's grammar lets through."""

    def __init__(self, folder, template, markers=(), special=()):
        checkpoint = write_tokenizer(folder, template, markers, special)
        self.tokenizer = Tokenizer(checkpoint)
        self.grammars = GrammarCompiler(checkpoint, [END_TOKEN])
        self.calls = find_call_format(self.tokenizer, typed_parts=False)

    def matcher(self, options, reasoning=None):
        options = convert(options, ChatOptions, BadRequest)
        grammar = checked_grammar(options, self.calls, self.tokenizer, self.grammars)
        if reasoning:
            grammar = after_reasoning(grammar, options, reasoning, self.tokenizer)
        return self.grammars.compile(grammar).result().deep_copy()

    def allows(self, text, options, reasoning=None):
        matcher = self.matcher(options, reasoning)
        assert not matcher.get_error()
        tokens = [*self.tokenizer.encode(text), END_TOKEN]
        return all(matcher.compute_logit_bias()[t] and matcher.consume_token(t) for t in tokens)


def read_calls(reader, text, size):
    """The content, and each call's name and arguments, from pieces of this size."""
    pieces = [reader.push(text[at : at + size], False) for at in range(0, len(text), size)]
    pieces.append(reader.push("", True))
    deltas, calls = [delta for _, found in pieces for delta in found], []
    for _, group in itertools.groupby(deltas, lambda delta: delta["index"]):
        functions = [delta["function"] for delta in group]
        calls.append((functions[0]["name"], "".join(f["arguments"] for f in functions)))
    return "".join(said for said, _ in pieces), calls
