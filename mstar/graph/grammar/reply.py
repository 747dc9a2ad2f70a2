"""The grammar that a request's format and tools hold its reply to, in llguidance's Lark syntax."""

import functools
import itertools
import json
from typing import Any

from mstar.config.documents import Unreadable, read_json
from mstar.config.strict import describe_unknown
from mstar.errors import BadRequest
from mstar.graph.grammar import lark
from mstar.graph.grammar.calls import CallGrammar
from mstar.graph.options import ChatOptions, Function, NamedTool, StructuredOutputs
from mstar.processing.grammar_compiler import GrammarCompiler, check_size
from mstar.processing.reasoning import ReasoningFormat
from mstar.processing.schemas import PatternCheck
from mstar.processing.tokenizer import Tokenizer
from mstar.processing.tool_format import NO_TOOLS, CallFormat

_KINDS = ("json", "regex", "choice", "grammar")
# The options that give the answer a form.
FORMAT_OPTIONS = ("response_format", "structured_outputs", *(f"guided_{kind}" for kind in _KINDS))
_MAX_PATTERN_CHECKS = 32
_ONE_LINE = {
    "whitespace_pattern": None,
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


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
    """None when the reply is free. It begins with the rule `start`."""
    answer, functions = _answer(options, compiles), _callable(options)
    if not functions:
        return "\n".join(["start: answer", *answer]) if answer else None
    if calls is None:
        raise BadRequest(NO_TOOLS)
    optional = options.tool_choice == "auto"
    several = options.parallel_tool_calls and not isinstance(options.tool_choice, NamedTool)
    grammar = CallGrammar(calls, tokenizer, compiles, optional, several)
    return "\n".join(grammar.rules(functions, bool(answer)) + (answer if optional else []))


def after_reasoning(
    grammar: str, options: ChatOptions, tags: ReasoningFormat, tokenizer: Tokenizer
) -> str:
    """The same grammar for the answer, with free reasoning before it."""
    opening, closing = (lark.tag(text, tokenizer) for text in (tags.opening, tags.closing))
    if tags.closing in tokenizer.reserved:
        marked = lark.marked_text(tokenizer, but=tags.closing).replace("TEXT", "THOUGHT")
        reasoning = f"reasoning: {marked} THOUGHT? {closing}"
    else:
        reasoning = f"reasoning[lazy]: THOUGHT {closing}"
    # Models leave a blank line here, which only JSON and calls can begin with unharmed.
    is_exact = any(form.json is None and not form.json_object for form in _forms(options))
    lead_in = "reasoning" if is_exact else r"reasoning /\n{1,2}/?"
    start = f"start: {lead_in} reply" if tags.is_open else f"start: ({opening} {lead_in})? reply"
    reply = grammar.replace("start:", "reply:", 1)
    return "\n".join([start, reasoning, f"THOUGHT: {lark.ANY_TEXT}", reply])


def _forms(options: ChatOptions) -> list[StructuredOutputs]:
    given = [options.structured_outputs] if options.structured_outputs else []
    older = {kind: getattr(options, f"guided_{kind}") for kind in _KINDS}
    return given + [StructuredOutputs(**{k: v}) for k, v in older.items() if v is not None]


def _answer(options: ChatOptions, compiles: PatternCheck) -> list[str]:
    """The rule `answer` with those that it uses, if the request gives the answer a form."""
    given, wanted = _forms(options), options.response_format
    if wanted and wanted.type == "text":
        wanted = None
    if len(given) + bool(wanted) > 1:
        raise BadRequest("give only one of response_format, structured_outputs and guided_*")
    if wanted and (shape := wanted.json_schema):
        return [f"answer: {lark.json_value(shape.schema, not shape.strict, compiles)}"]
    if wanted:
        given = [StructuredOutputs(json_object=True)]
    return _structured(given[0]) if given else []


def _structured(wanted: StructuredOutputs) -> list[str]:
    if wanted.choice is not None:
        return ["answer: CHOICE", f"CHOICE: {lark.one_of(wanted.choice)}"]
    if wanted.regex is not None:
        check_size(len(wanted.regex))
        return [f"answer: {lark.regex(wanted.regex)}"]
    if wanted.grammar is not None:
        check_size(len(wanted.grammar))
        return [f"answer: {lark.nested(wanted.grammar)}"]
    schema = {"type": "object"} if wanted.json is None else wanted.json
    try:
        parsed = read_json(schema, dict[str, Any]) if isinstance(schema, str) else schema
    except Unreadable as error:
        raise BadRequest(f"the JSON schema is not a JSON object: {error}") from None
    spacing: dict[str, Any] = {}
    if wanted.disable_any_whitespace:
        spacing = _ONE_LINE
    elif wanted.whitespace_pattern:
        spacing = {"whitespace_pattern": wanted.whitespace_pattern}
    return [f"answer: {lark.json_value(parsed, **spacing)}"]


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
