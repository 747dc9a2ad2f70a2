"""The rules of a reply that may or must be tool calls, for each format of call."""

import json
from dataclasses import dataclass
from typing import Any

from mstar.errors import BadRequest
from mstar.graph.grammar import lark
from mstar.graph.grammar.xml_parameters import Parameter, spellings
from mstar.graph.options import Function
from mstar.processing.grammar_compiler import check_size
from mstar.processing.schemas import PatternCheck
from mstar.processing.tokenizer import Tokenizer
from mstar.processing.tool_format import (
    BARE_OPENINGS,
    FUNCTION_END,
    MISTRAL_ID_LENGTH,
    VALUE_END,
    CallFormat,
)

_PYTHON_TAG = "<|python_tag|>"
_ID = f"/[a-zA-Z0-9]{{{MISTRAL_ID_LENGTH}}}/"
_END = json.dumps(VALUE_END)
# What the XML of a call can enforce of the object that its parameters make up.
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_OBJECT_NOTES = {"title", "description", "examples", "default", "definitions", "$defs", "$schema"}


@dataclass
class CallGrammar:
    calls: CallFormat
    tokenizer: Tokenizer
    compiles: PatternCheck
    # Whether the reply may be something else, and whether it may have more than one call.
    optional: bool
    several: bool

    def rules(self, functions: list[Function], has_answer: bool) -> list[str]:
        """With `has_answer`, a reply that is not calls follows the rule `answer`."""
        rules = self._tagged(has_answer) if self.calls.tags else self._bare(has_answer)
        bodies = []
        for number, function in enumerate(functions):
            schema, arguments = function.parameters or {"additionalProperties": False}, "free"
            if schema.get("type", "object") != "object":
                raise BadRequest(
                    f"the parameters of tool {function.name!r} must be of type 'object'"
                )
            # A call that the model chose to make keeps to its schema only if the tool is strict.
            if function.strict or not self.optional:
                arguments = f"arguments_{number}"
                rules += self._arguments(arguments, schema, not function.strict)
            bodies.append(self._body(function.name, arguments))
        return [*rules, f"body: {' | '.join(bodies)}", *self._free_arguments()]

    def _tagged(self, has_answer: bool) -> list[str]:
        calls, opener = self.calls, self.calls.tags[0]
        opening, *others = (lark.tag(text, self.tokenizer) for text in calls.tags)
        after, before = (s and json.dumps(s) for s in (calls.after_opening, calls.before_closing))
        if calls.style == "mistral_list":
            more = '(", " body)*' * self.several
            rules = [f'calls: {after} "[" body {more} "]"']
        elif calls.style == "mistral_args":
            rules = [f"calls: body {f'({opening} body)*' * self.several}"]
        else:
            more = f'("\\n"? {opening} call)*' * self.several
            rules = [f"call: {after} body {before} {others[0]}", f'calls: call {more} "\\n"?']
        if not self.optional:
            return [f"start: {opening} calls", *rules]
        if has_answer:
            return [f"start: answer | {opening} calls", *rules]
        if opener in self.tokenizer.reserved:
            lead_in = f"lead_in: TEXT? {opening}"
        else:
            lead_in = f"lead_in[lazy]: TEXT {opening}"
        start = f"start: {lark.marked_text(self.tokenizer, but=opener)} (TEXT? | lead_in calls)"
        return [start, lead_in, f"TEXT: {lark.ANY_TEXT}", *rules]

    def _bare(self, has_answer: bool) -> list[str]:
        # Llama 3.1 begins a call with this token, which does not show in the text.
        tag = self.tokenizer.backend.token_to_id(_PYTHON_TAG)
        call = "body" if tag is None else f"<[{tag}]>? body"
        if not self.optional:
            return [f"start: {call}"]
        if has_answer:
            raise BadRequest(
                "this checkpoint's tool calls are bare JSON, which could not be told from a "
                "structured reply; set tool_choice to 'none' or 'required'"
            )
        return [
            f"start: {lark.marked_text(self.tokenizer)} TEXT? | {call}",
            f"TEXT: {lark.ANY_TEXT} & ~({lark.one_of(BARE_OPENINGS)} {lark.ANY_TEXT})",
        ]

    def _body(self, name: str, arguments: str) -> str:
        head = lark.one_of(self.calls.heads(name))
        match self.calls.style:
            case "qwen_xml":
                return f"{head} {arguments} {json.dumps(FUNCTION_END)}"
            case "mistral_list":
                return f'{head} {arguments} (", \\"id\\": \\"" {_ID} "\\"")? "}}"'
            case "mistral_args":
                _, call_id, args = (lark.tag(text, self.tokenizer) for text in self.calls.tags)
                return f"{json.dumps(name)} ({call_id} {_ID})? {args} {arguments}"
        return f'{head} {arguments} "}}"'

    def _free_arguments(self) -> list[str]:
        if self.calls.style != "qwen_xml":
            return [f"free: {lark.json_value({'type': 'object'})}"]
        # A line that does not begin with the closing tag. Written with the operator ~, it is too
        # costly to combine with a maxLength.
        tag, line = VALUE_END.strip(), r"[^\n]*"
        others = "|".join(rf"{tag[:at]}([^{tag[at]}\n]{line})?" for at in range(len(tag)))
        # The lexer does not go back, so a value and its end are one lexeme.
        return [
            r"free: (/<parameter=[^>\n]+>\n/ VALUE)*",
            f"VALUE: UNENDED {_END}",
            "UNENDED: " + lark.regex(rf"{line}(\n({others}))*"),
        ]

    def _arguments(self, rule: str, schema: dict[str, Any], lenient: bool) -> list[str]:
        if self.calls.style != "qwen_xml":
            shape = lark.json_value(schema | {"type": "object"}, lenient, self.compiles)
            return [f"{rule}: {shape}"]
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise BadRequest("a tool's 'properties' must be an object, and 'required' an array")
        properties = properties | {
            name: {} for name in map(str, required) if name not in properties
        }
        others = schema.get("additionalProperties", True)
        unenforced = schema.keys() - _OBJECT_KEYWORDS - _OBJECT_NOTES
        if others and others is not True and not properties:
            unenforced.add("additionalProperties")
        if unenforced and not lenient:
            raise BadRequest(
                f"this checkpoint writes tool calls as XML, where {min(unenforced)!r:.80} cannot "
                "be enforced at the top of a strict tool's parameters"
            )
        if not properties and others is not False:
            return [f"{rule}: free"]
        rules, sequence, size, needed = [], [], 0, set(map(str, required))
        for number, (name, shape) in enumerate(properties.items()):
            if not name or ">" in name or "\n" in name:
                raise BadRequest(f"a parameter named {name!r:.80} cannot be written as XML")
            if shape is not False:
                value, opening = f"{rule}_{number}", json.dumps(f"<parameter={name}>\n")
                rules += self._xml_value(value, Parameter.of(shape, schema), schema, lenient)
                sequence.append(f"({opening} {value})" + "?" * (name not in needed))
                # Each value may repeat the schema's definitions.
                check_size(size := size + len(rules[-1]))
        return [f"{rule}: {' '.join(sequence) or json.dumps('')}", *rules]

    def _xml_value(
        self, rule: str, parameter: Parameter, root: dict[str, Any], lenient: bool
    ) -> list[str]:
        words = sorted({text for value in parameter.constants for text in spellings(value)})
        forms, rules = [json.dumps(word + VALUE_END) for word in words], []
        for number, schema in enumerate(parameter.texts):
            lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            if not lengths.replace(",", "").isdecimal():
                raise BadRequest("minLength and maxLength must be whole numbers")
            forms.append("VALUE" if lengths == "0," else f"{rule.upper()}_{number}")
            if lengths != "0,":
                rules.append(f"{forms[-1]}: (UNENDED & /(?s:.{{{lengths}}})/) {_END}")
        if parameter.documents:
            shape = _with_definitions({"anyOf": parameter.documents}, root)
            value = lark.json_value(shape, lenient, self.compiles, whitespace_pattern=r"\x20")
            forms.append(f"{rule}_json {_END}")
            rules.append(f"{rule}_json: {value}")
        if not forms:
            raise BadRequest("a tool has a parameter that no value matches")
        return [f"{rule}: {' | '.join(forms)}", *rules]


def _with_definitions(part: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A part of a schema as a schema of its own, whose references still lead into `root`."""
    if '"$ref": "#' not in json.dumps(part):
        return part
    whole = json.dumps(part | {"$defs": {"root": root}})
    moved: dict[str, Any] = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved
