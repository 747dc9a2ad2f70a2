"""Carries a chat template's refusal from the frontend to the worker, inside the prompt.

The frontend reports a template's error with no reason. So the template that it gets writes the
reason between two marks instead, and the worker refuses the request in its own words.
"""

import json

import tokenizers

from mstar.errors import BadRequest
from mstar.graph import Model, TextModel
from mstar.processing.tokenizer import ESCAPE
from mstar.processing.tool_format import NO_TOOLS

_MARK = f"<|refusal{ESCAPE}|>"
_MACROS = """
{%- macro mstar_refuse(reason) %}MARK{{ reason }}MARK{% endmacro %}
{%- macro raise_exception(reason) %}
  {{- mstar_refuse("the chat template refused the messages: " ~ reason) }}
{%- endmacro %}""".replace("MARK", _MARK)
_REFUSE_TOOLS = """
{%- if tools or messages | selectattr("tool_calls") | list %}{{ mstar_refuse(REASON) }}{% endif %}
""".replace("REASON", json.dumps(NO_TOOLS)).rstrip()
# The frontend joins a message's text parts, unless its probe shows that the template needs lists.
_NEED_PARTS = """
{%- if messages | length == 1 and messages[0].content is string %}
  {{- mstar_refuse("the frontend did not pass the message's parts") }}
{%- else %}"""


def with_refusals(template: str, model: Model) -> str:
    if len(model.input_modalities) > 1:
        template = f"{_NEED_PARTS}{template}{{% endif %}}"
    has_tools = isinstance(model, TextModel) and model.call_format
    return _MACROS + ("" if has_tools else _REFUSE_TOOLS) + template


def frontend_tokenizer(model: Model) -> tokenizers.Tokenizer:
    """The model's own, with the mark as one more token."""
    marked = tokenizers.Tokenizer.from_str(model.tokenizer.unescaping_backend.to_str())
    marked.add_special_tokens([_MARK])
    return marked


class Refusals:
    def __init__(self, model: Model) -> None:
        self._tokenizer = model.tokenizer
        [self._mark] = frontend_tokenizer(model).encode(_MARK, add_special_tokens=False).ids

    def check(self, ids: list[int]) -> None:
        if ids.count(self._mark) > 1:
            start = ids.index(self._mark) + 1
            reason = ids[start : ids.index(self._mark, start)]
            raise BadRequest(self._tokenizer.decode(reason, special=True).strip())
