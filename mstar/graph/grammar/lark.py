"""The pieces that grammars are made of, in llguidance's Lark syntax."""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

from mstar.errors import BadRequest
from mstar.processing.grammar_compiler import MAX_GRAMMAR_BYTES
from mstar.processing.schemas import PatternCheck, compilable
from mstar.processing.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
# A space or one indented line break. Given a free hand, small models write white space for ever.
_WHITESPACE = r"\x20|\n[\x20\t]{0,40}"
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
# The conversion runs in the server's process, and its time grows with the square of this.
_MAX_GBNF_RULES = 512


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(json.dumps, texts))})"


def tag(text: str, tokenizer: Tokenizer) -> str:
    """llguidance never takes an added token for text, so one is named by its id."""
    return f"<[{tokenizer.reserved[text]}]>" if text in tokenizer.reserved else json.dumps(text)


def marked_text(tokenizer: Tokenizer, but: str = "") -> str:
    """Text up to its last marker, such as <think>. The grammar must define TEXT."""
    markers = sorted(number for text, number in tokenizer.markers.items() if text != but)
    return f"(TEXT? <[{','.join(map(str, markers))}]>)*" if markers else ""


def json_value(
    schema: dict[str, Any],
    lenient: bool = False,
    compiles: PatternCheck = lambda _: True,
    **settings: Any,
) -> str:
    """`lenient` passes over the keywords that cannot be enforced, where otherwise they fail."""
    settings = {"whitespace_pattern": _WHITESPACE, "lenient": lenient} | settings
    try:
        write = functools.partial(json.dumps, separators=(",", ":"), allow_nan=False)
        # A longer one will be refused, and is not worth a walk.
        if len(write(schema)) <= MAX_GRAMMAR_BYTES:
            schema = compilable(schema, lenient, compiles)
        return f"%json {write(schema | {'x-guidance': settings})}"
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"a schema is not valid JSON: {error}") from None


def regex(pattern: str) -> str:
    # Imported late, so that all else works on a host without it.
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def nested(grammar: str) -> str:
    """A client's grammar, in GBNF or Lark."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if rules := len(_GBNF_RULE.findall(grammar)):
        if rules > _MAX_GBNF_RULES:
            raise BadRequest(f"a GBNF grammar may have {_MAX_GBNF_RULES} rules")
        try:
            grammar = gbnf_to_lark(grammar).replace("%llguidance {}", "", 1)
        except Exception as error:
            raise BadRequest(f"the grammar is not valid GBNF: {error!s:.300}") from None
    return f"%lark {{\n{grammar}\n}}"
