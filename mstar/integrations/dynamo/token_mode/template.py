"""The chat template for the frontend, which renders and tokenizes chats by itself."""

import itertools
import json

from mstar.api.openai.messages import ROLE_ALIASES
from mstar.graph import Model, TextModel
from mstar.processing.chat_template import is_reserved
from mstar.processing.tokenizer import ESCAPE, Tokenizer
from mstar.processing.tool_format import MISTRAL_ID_LENGTH

# Unless a template's source has that word, the frontend writes thoughts into the content itself.
_ESCAPING = """{# reasoning_content #}
{%- macro mstar_escaped(value) %}
  {%- set mstar = namespace(text=[value] | string, json="") %}
  {%- for start, tokens in GROUPS if start in mstar.text %}
    {%- for token in tokens if token in mstar.text %}
      {%- set escaped = token[:1] ~ "ESCAPE" ~ token[1:] %}
      {%- set json = mstar.json or value | tojson %}
      {%- set mstar.json = json | replace((token | tojson)[1:-1], (escaped | tojson)[1:-1]) %}
    {%- endfor %}
  {%- endfor %}{{ mstar.json }}
{%- endmacro %}
{%- if custom_tools is defined %}
  {{- raise_exception("chat_template_kwargs may not set 'custom_tools'") }}
{%- endif %}"""
# Any variable may come from a client's chat_template_kwargs.
_ESCAPE_VARIABLE = """
{%- set mstar_json = mstar_escaped(NAME) if NAME else "" %}
{%- if mstar_json %}{% set NAME = mstar_json | fromjson %}{% endif %}"""
_JINJA_NAMES = {"loop", "caller", "varargs", "kwargs", "super"}
# `CallFormat.for_template` in Jinja. The frontend's own ids are too long for Mistral's templates.
_SHORT_IDS = """
{%- macro mstar_id(id) %}{{ ("0" * LENGTH ~ id | replace("_", "") | replace("-", ""))[-LENGTH:] }}
{%- endmacro %}
{%- set short = namespace(turns=[], calls=[], turn=none) %}
{%- for turn in messages %}
  {%- set short.calls = [] %}
  {%- for call in turn.tool_calls or [] %}
    {%- set short.calls = short.calls + [dict(call, id=mstar_id(call.id))] %}
  {%- endfor %}
  {%- set short.turn = dict(turn, tool_calls=short.calls) if short.calls else turn %}
  {%- if turn.tool_call_id is string %}
    {%- set short.turn = dict(turn, tool_call_id=mstar_id(turn.tool_call_id)) %}
  {%- endif %}
  {%- set short.turns = short.turns + [short.turn] %}
{%- endfor %}
{%- set messages = short.turns %}""".replace("LENGTH", str(MISTRAL_ID_LENGTH))
_ROLES = """
{%- set aliases = ALIASES %}
{%- if messages | selectattr("role", "in", aliases) | list %}
  {%- set renamed = namespace(turns=[]) %}
  {%- for turn in messages %}
    {%- set renamed.turns = renamed.turns + [dict(turn, role=aliases[turn.role] or turn.role)] %}
  {%- endfor %}
  {%- set messages = renamed.turns %}
{%- endif %}""".replace("ALIASES", json.dumps(ROLE_ALIASES))
# For a template that has a mark for pictures only, which the model also uses for videos.
_VIDEOS_AS_PICTURES = """
{%- set marked = namespace(turns=[], parts=[]) %}
{%- for turn in messages %}
  {%- if turn.content and turn.content is not string %}
    {%- set marked.parts = [] %}
    {%- for part in turn.content %}
      {%- set marked.parts = marked.parts + [{"type": "image"} if part.type == "video" else part] %}
    {%- endfor %}
    {%- set marked.turns = marked.turns + [dict(turn, content=marked.parts)] %}
  {%- else %}
    {%- set marked.turns = marked.turns + [turn] %}
  {%- endif %}
{%- endfor %}
{%- set messages = marked.turns %}"""


def chat_template(model: Model) -> str | None:
    """The model's own, after Jinja that does to the messages what our other frontends do."""
    if not (template := model.tokenizer.chat_template):
        return None
    marks = model.placeholders
    shares_mark = "video" in marks and marks["video"] == marks.get("image")
    text = template if isinstance(template, str) else template["default"]
    calls = model.call_format if isinstance(model, TextModel) else None
    short_ids = _SHORT_IDS if calls and calls.is_mistral else ""
    return (
        _ROLES + short_ids + _escaping(model.tokenizer) + _VIDEOS_AS_PICTURES * shares_mark + text
    )


def _escaping(tokenizer: Tokenizer) -> str:
    """`Tokenizer.escape` in Jinja, for text that `tokenizer.unescaping_backend` will read."""
    # Grouped by their start, so that a usual chat is searched only a few times.
    groups = itertools.groupby(sorted(tokenizer.control_tokens), lambda token: token[:2])
    listed = json.dumps([[start, list(tokens)] for start, tokens in groups], ensure_ascii=False)
    others = tokenizer.template_names - tokenizer.special_tokens.keys() - _JINJA_NAMES
    names = ["messages", "tools", *sorted(name for name in others if not is_reserved(name))]
    variables = "".join(_ESCAPE_VARIABLE.replace("NAME", name) for name in names)
    return _ESCAPING.replace("ESCAPE", ESCAPE).replace("GROUPS", listed) + variables + '{{ "" }}'
