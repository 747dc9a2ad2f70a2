"""The grammar that `response_format` and `tools` hold a reply to, in llguidance's Lark syntax."""

import functools
import itertools
import json
from typing import Any

from mstar.config.strict import describe_unknown
from mstar.errors import BadRequest
from mstar.graph.options import ChatOptions, Function, NamedTool, ResponseFormat
from mstar.processing.grammar_compiler import MAX_GRAMMAR_BYTES, GrammarCompiler
from mstar.processing.schemas import PatternCheck, compilable
from mstar.processing.tokenizer import Tokenizer
from mstar.processing.tool_format import (
    BARE_OPENINGS,
    CLOSING_TAG,
    NO_TOOLS,
    OPENING_TAG,
    CallFormat,
)

# A space or one indented line break. Given a free hand, small models write white space for ever.
_WHITESPACE = r"\x20|\n[\x20\t]{0,40}"
_ANY_TEXT = "(?s:.*)"
_PYTHON_TAG = "<|python_tag|>"
_MAX_PATTERN_CHECKS = 32


def checked_grammar(
    options: ChatOptions, calls: CallFormat | None, tokenizer: Tokenizer, grammars: GrammarCompiler
) -> str | None:
    """One that workers can take. Patterns are tried one by one only if the whole fails."""
    if (grammar := reply_grammar(options, calls, tokenizer)) is None:
        return None
    try:
        grammars.check(grammar)
    except BadRequest as refusal:
        if "regex" not in str(refusal):
            raise
        tried = itertools.count(1)

        @functools.cache
        def compiles(pattern: str) -> bool:
            alone = f"start: %json {json.dumps({'type': 'string', 'pattern': pattern})}"
            return next(tried) <= _MAX_PATTERN_CHECKS and not grammars.find_error(alone)

        grammar = reply_grammar(options, calls, tokenizer, compiles) or grammar
        grammars.check(grammar)
    return grammar


def reply_grammar(
    options: ChatOptions,
    calls: CallFormat | None,
    tokenizer: Tokenizer,
    compiles: PatternCheck = lambda _: True,
) -> str | None:
    """None when the reply is free."""
    answer, functions = _answer(options.response_format, compiles), _callable(options)
    if not functions:
        return answer and f"start: {answer}"
    if calls is None:
        raise BadRequest(NO_TOOLS)
    optional = options.tool_choice == "auto"
    several = options.parallel_tool_calls and not isinstance(options.tool_choice, NamedTool)
    if calls.tagged:
        rules = _tagged_calls(calls, tokenizer.markers, optional, several, answer)
    else:
        rules = _bare_call(tokenizer, optional, answer)
    return "\n".join(rules + _call_bodies(calls, functions, optional, compiles))


def _answer(wanted: ResponseFormat | None, compiles: PatternCheck) -> str | None:
    if wanted is None or wanted.type == "text":
        return None
    if given := wanted.json_schema:
        return _json(given.schema, not given.strict, compiles)
    return _json({"type": "object"})


def _callable(options: ChatOptions) -> list[Function]:
    choice, functions = options.tool_choice, {t.function.name: t.function for t in options.tools}
    if len(functions) < len(options.tools):
        raise BadRequest("two of the tools have the same name")
    if choice not in ("none", "auto") and not functions:
        raise BadRequest("this tool_choice needs 'tools'")
    if not isinstance(choice, NamedTool):
        return [] if choice == "none" else list(functions.values())
    if (name := choice.function.name) not in functions:
        raise BadRequest(f"tool_choice: {describe_unknown('tool', name, functions)}")
    return [functions[name]]


def _tagged_calls(
    calls: CallFormat, markers: dict[str, int], optional: bool, several: bool, answer: str | None
) -> list[str]:
    """llguidance never takes a marker for text, so each is named by its id where it may stand."""
    opening, closing = (
        f"<[{markers[tag]}]>" if tag in markers else json.dumps(tag)
        for tag in (OPENING_TAG, CLOSING_TAG)
    )
    after, before = (
        json.dumps(s) if s else "" for s in (calls.after_opening, calls.before_closing)
    )
    more = f'("\\n"? {opening} call)*' if several else ""
    rules = [f"call: {after} body {before} {closing}", f"calls: call {more}"]
    if not optional:
        return [f"start: {opening} calls", *rules]
    if answer:
        return [f"start: answer | {opening} calls", f"answer: {answer}", *rules]
    others = [number for text, number in markers.items() if text != OPENING_TAG]
    if OPENING_TAG in markers:
        lead_in = f"lead_in: TEXT? {opening}"
    else:
        lead_in = f"lead_in[lazy]: TEXT {opening}"
    start = f"start: {_marked_text(others)} (TEXT? | lead_in calls)"
    return [start, lead_in, f"TEXT: /{_ANY_TEXT}/", *rules]


def _bare_call(tokenizer: Tokenizer, optional: bool, answer: str | None) -> list[str]:
    # Llama 3.1 begins a call with this token, which does not show in the text.
    tag = tokenizer.backend.token_to_id(_PYTHON_TAG)
    call = "body" if tag is None else f"<[{tag}]>? body"
    if not optional:
        return [f"start: {call}"]
    if answer:
        raise BadRequest(
            "this checkpoint's tool calls are bare JSON, which could not be told from a "
            "response_format; set tool_choice to 'none' or 'required'"
        )
    openings = " | ".join(map(json.dumps, BARE_OPENINGS))
    return [
        f"start: {_marked_text(list(tokenizer.markers.values()))} TEXT? | {call}",
        f"TEXT: /{_ANY_TEXT}/ & ~(({openings}) /{_ANY_TEXT}/)",
    ]


def _marked_text(markers: list[int]) -> str:
    return f"(TEXT? <[{','.join(map(str, sorted(markers)))}]>)*" if markers else ""


def _call_bodies(
    calls: CallFormat, functions: list[Function], optional: bool, compiles: PatternCheck
) -> list[str]:
    """A call that the model chose to make keeps to its schema only if the tool is strict."""
    bodies, rules = [], [f"any_object: {_json({'type': 'object'})}"]
    for number, function in enumerate(functions):
        schema, arguments = function.parameters or {"additionalProperties": False}, "any_object"
        if schema.get("type", "object") != "object":
            raise BadRequest(f"the parameters of tool {function.name!r} must be of type 'object'")
        if function.strict or not optional:
            arguments = f"arguments_{number}"
            shape = _json(schema | {"type": "object"}, not function.strict, compiles)
            rules.append(f"{arguments}: {shape}")
        heads = " | ".join(map(json.dumps, calls.heads(function.name)))
        bodies.append(f'({heads}) {arguments} "}}"')
    return [f"body: {' | '.join(bodies)}", *rules]


def _json(
    schema: dict[str, Any], lenient: bool = False, compiles: PatternCheck = lambda _: True
) -> str:
    """`lenient` passes over the keywords that cannot be enforced, where otherwise they fail."""
    settings = {"x-guidance": {"whitespace_pattern": _WHITESPACE, "lenient": lenient}}
    try:
        write = functools.partial(json.dumps, separators=(",", ":"), allow_nan=False)
        # A longer one will be refused, and is not worth a walk.
        if len(write(schema)) <= MAX_GRAMMAR_BYTES:
            schema = compilable(schema, lenient, compiles)
        return f"%json {write(schema | settings)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"a schema is not valid JSON: {error}") from None
